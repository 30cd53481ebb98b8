-- A resume state as format 1 stored it. Every later release must read it, so this file never changes.
PRAGMA application_id = 1330992204;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE held (row INTEGER PRIMARY KEY, error TEXT, digest BLOB NOT NULL, line BLOB NOT NULL);
INSERT INTO "held" VALUES(3,NULL,X'16000871CC6FDE16',X'7B22726F77223A20332C2022726573706F6E7365223A2022227D0A');
CREATE TABLE job (identity TEXT NOT NULL);
INSERT INTO "job" VALUES('{"input": "abc", "temperature": 0.5}');
CREATE TABLE written (row INTEGER PRIMARY KEY, error TEXT, digest BLOB NOT NULL);
INSERT INTO "written" VALUES(0,NULL,X'16ACD2CCA8E81FB0');
INSERT INTO "written" VALUES(1,'bad',X'27EEAA94710E7185');
COMMIT;

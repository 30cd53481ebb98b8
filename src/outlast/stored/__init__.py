"""What a server keeps for its callers: responses, files and batches, in the state folder or else in memory."""

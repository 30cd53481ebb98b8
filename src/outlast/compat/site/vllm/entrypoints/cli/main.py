from outlast.__main__ import main

if __name__ == "__main__":
    main(default_host="0.0.0.0")

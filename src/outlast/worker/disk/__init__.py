"""What a worker keeps in the state folder: its packed weights, and the prefix cache below the one in memory."""

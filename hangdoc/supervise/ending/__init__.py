"""What is done about a hung job: its snapshot is kept, the user's command runs, and its processes are ended."""

"""Follows a rank's wait through the threads and processes of its host, for the signatures that end there."""

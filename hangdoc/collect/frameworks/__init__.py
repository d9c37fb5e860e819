"""What each framework keeps in a rank's memory."""

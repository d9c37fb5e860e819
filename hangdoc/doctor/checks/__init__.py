"""One module for each subject. A check reads the machine and changes nothing."""

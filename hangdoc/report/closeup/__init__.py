"""What the HTML report shows beyond the diagnosis. It is worked out only when that report is asked for."""

"""`hangdoc demo`. The scripts in jobs/ run in processes of their own; hangdoc never imports them."""

"""`hangdoc portable`: the collector as one file, for a container that lacks hangdoc."""

"""hangdoc beside what people use today."""

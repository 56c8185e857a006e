"""What families are built from: base classes, codecs, objectives and supports."""

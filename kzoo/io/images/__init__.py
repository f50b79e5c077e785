"""Images and clips, with their labels or captions."""

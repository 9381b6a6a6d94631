"""Programs whose text is sent to a node. They run on Python 3.7 and later, and import no railcheck."""

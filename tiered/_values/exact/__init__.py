"""The default codec: MessagePack, extended so that a value keeps its types."""

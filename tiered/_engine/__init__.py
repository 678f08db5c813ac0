"""The flows of a node, each written once for threads and tasks."""

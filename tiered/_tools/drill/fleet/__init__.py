"""A throwaway fleet: its database, its nodes and their workload."""

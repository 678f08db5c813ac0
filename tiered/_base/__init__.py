"""What every layer needs: errors, time budgets, and the differences between threads and tasks."""

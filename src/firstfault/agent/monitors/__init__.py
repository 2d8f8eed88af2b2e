"""What watches a running attempt, each on a thread of its own."""

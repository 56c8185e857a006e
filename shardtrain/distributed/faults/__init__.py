"""How a job stops, fails and notices a stall."""

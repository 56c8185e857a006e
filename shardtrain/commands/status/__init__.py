"""`shardtrain status`, a report on runs from their folders alone. It imports no torch, and writes nothing there."""

"""`shardtrain status` reports on runs from their folders alone. It imports no torch, and writes nothing there."""

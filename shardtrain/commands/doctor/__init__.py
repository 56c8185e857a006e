"""`shardtrain doctor` finds out in two minutes whether a cluster can train."""

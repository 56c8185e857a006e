"""`shardtrain doctor`, a two-minute test of whether a cluster can train."""

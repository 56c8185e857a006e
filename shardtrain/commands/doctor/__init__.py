"""`shardtrain doctor`: finding out in two minutes whether a cluster can train."""

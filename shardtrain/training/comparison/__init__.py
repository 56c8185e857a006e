"""`shardtrain sample`: the same prompts and seeds through several checkpoints."""

"""`moekern bench --model`: a real model's MoE block, beside the floor and the peers."""

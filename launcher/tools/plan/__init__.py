"""`flipserve plan`: prints what the planner predicts for a model, hardware and workload."""

"""Predicts what layouts would cost, from a config.json and a description of the hardware.

job = planned_job(ServerConfig("Qwen/Qwen3.5-27B", pp=3))              # model.py
cluster = ClusterSpec((CARDS["rtx3090"],) * 3, 3, True, PCIE, ETHERNET)    # cluster.py
costs = predict_costs(job, cluster, Workload(prompt=4096))             # predict.py
outcome = predict_outcome(job, costs, Workload(prompt=4096))           # outcome.py
"""

"""The ranks of a script. The leader lives in the test's process, so rank 0 only follows too."""

import os
from typing import NoReturn, assert_never

import zmq

from devtools.scripted.fault_injector import FaultInjector
from devtools.scripted.orders import (
    Delay,
    FromRank,
    InjectFault,
    RankStatus,
    Reset,
    StatusRequest,
    ToRank,
    log_file,
)
from launcher.job.job import Job
from launcher.worker.assembly import boot_rank
from launcher.worker.hardware import Hardware
from launcher.worker.node import run_node
from launcher.worker.rank import join_world
from runtime.distributed.control.channels import Receiver, Sender
from runtime.protocol.plan import StepPlan


def follow(job: Job, hardware: Hardware, rank: int) -> NoReturn:
    with log_file(job.run_folder, rank).open("a") as log:
        os.dup2(log.fileno(), 2)
    context = zmq.Context()
    orders: Receiver[ToRank] = Receiver(context, job.endpoints.plans(rank), ToRank)
    answers: Sender[FromRank] = Sender(context, job.endpoints.results)
    rig = FaultInjector(boot_rank(job, hardware, join_world(job, rank)).executor)
    while True:
        match order := orders.receive():
            case StepPlan():
                answers.send(rig.execute(order))
            case InjectFault():
                rig.plant(order)
            case Delay():
                rig.delay(order)
            case Reset():
                rig.reset()
            case StatusRequest():
                answers.send(RankStatus(order.ticket, rank, rig.open_sequences, rig.delays_served))
            case _:
                assert_never(order)


if __name__ == "__main__":
    run_node(follow)

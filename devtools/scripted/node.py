"""The ranks of a script. The leader lives in the test's process, so rank 0 only follows too."""

import os
from typing import NoReturn, assert_never

import zmq

from devtools.scripted import orders
from devtools.scripted.fault_injector import FaultInjector
from launcher.job.job import Job
from launcher.worker.assembly import boot_rank
from launcher.worker.hardware import Hardware
from launcher.worker.node import run_node
from launcher.worker.rank import join_world
from runtime.distributed.control.channels import Receiver, Sender
from runtime.protocol.plan import StepPlan


def follow(job: Job, hardware: Hardware, rank: int) -> NoReturn:
    with orders.log_file(job.run_folder, rank).open("a") as log:
        os.dup2(log.fileno(), 2)
    context = zmq.Context()
    inbox: Receiver[orders.ToRank] = Receiver(context, job.endpoints.plans(rank), orders.ToRank)
    answers: Sender[orders.FromRank] = Sender(context, job.endpoints.results)
    injector = FaultInjector(boot_rank(job, hardware, join_world(job, rank)).executor)
    while True:
        match order := inbox.receive():
            case StepPlan():
                answers.send(injector.execute(order))
            case orders.InjectFault():
                injector.plant(order)
            case orders.Delay():
                injector.delay(order)
            case orders.Reset():
                injector.reset()
            case orders.StatusRequest():
                answers.send(
                    orders.RankStatus(
                        order.ticket, rank, injector.open_sequences, injector.delays_served
                    )
                )
            case _:
                assert_never(order)


if __name__ == "__main__":
    run_node(follow)

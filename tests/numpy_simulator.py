"""Two simulators in plain Python, which share no code with the engine and follow docs/model.md."""

import math
from collections import Counter
from dataclasses import dataclass, field


def rigid_end_times(jobs, gpus, rank, *, preemptive=False, blocking=False):
    """Serves jobs of (submit time, GPUs, duration) by `rank(seconds left, GPUs)`, least first."""
    now, arrived, left, running, ends = 0, 0, {}, [], [None] * len(jobs)
    while left or arrived < len(jobs):
        while arrived < len(jobs) and jobs[arrived][0] <= now:
            left[arrived] = jobs[arrived][2]
            arrived += 1
        running = [] if preemptive else [job for job in running if job in left]
        for job in sorted(left.keys() - running, key=lambda j: (rank(left[j], jobs[j][1]), j)):
            if sum(jobs[j][1] for j in [*running, job]) <= gpus:
                running.append(job)
            elif blocking:
                break
        to_arrival = jobs[arrived][0] - now if arrived < len(jobs) else math.inf
        elapsed = min([to_arrival, *(left[job] for job in running)])
        now += elapsed
        for job in running:
            left[job] -= elapsed
            if not left[job]:
                ends[job] = now
                del left[job]
    return ends


@dataclass
class Job:
    submit: float
    model: object
    batch: float
    gpus: int
    min_gpus: int
    max_gpus: int
    duration: float
    done: float = 0.0
    pause: float = 0.0
    end: float = math.nan
    nodes: Counter = field(default_factory=Counter)


def queue(loads):
    """The mean number of senders among jobs with these loads."""
    if not loads:
        return 0
    weights = [u / (1 + 4 * u) for u in loads]
    typical = sum(w * u for w, u in zip(weights, loads, strict=True)) / sum(weights)
    rest = max(sum(loads) - 3 * typical, 0)
    q = (rest - 1 + math.sqrt((rest - 1) ** 2 + 4 * typical * rest)) / (2 * typical)
    for k in (2, 1, 0):
        q = max(sum(loads) - k * typical, 0) * (1 + q) / (1 + typical * q)
    return q


class Simulator:
    """Optimus with the pack placer, under contention."""

    def __init__(self, spec, contention, pause, sharing="queue"):
        self.spec, self.contention, self.pause, self.sharing = spec, contention, pause, sharing
        self.capacity = {"nic": spec.nic_gbps * 1.25e8, "rack": spec.uplink_gbps * 1.25e8}
        self.inside = spec.inside_node_gbps * 1.25e8

    def step_time(self, job, gpus, nodes, bandwidth):
        model, local = job.model, math.ceil(job.batch / gpus)
        parts = math.ceil(local / model.max_local_batch)
        per_sample = model.compute_per_sample * (model.solo_factor if gpus == 1 else 1)
        compute = model.compute_fixed + per_sample * math.ceil(local / parts)
        latency = model.latency_per_gpu * (gpus - 1) + model.latency_per_node * (nodes - 1)
        talk = self.ring_bytes(job, gpus) / bandwidth + latency
        power = model.overlap
        return (parts - 1) * compute + (compute**power + talk**power) ** (1 / power)

    def ring_bytes(self, job, gpus):
        return 2 * (gpus - 1) / gpus * job.model.gradient_bytes

    def ideal_step(self, job, gpus):
        nodes = math.ceil(gpus / self.spec.gpus_per_node)
        limits = [self.inside]
        limits += [self.capacity["nic"]] * (nodes > 1)
        limits += [self.capacity["rack"]] * (nodes > self.spec.nodes_per_rack)
        return self.step_time(job, gpus, nodes, min(limits))

    def links(self, job):
        racks = {node // self.spec.nodes_per_rack for node in job.nodes}
        nics = [("nic", node) for node in job.nodes if len(job.nodes) > 1]
        return nics + [("rack", rack) for rack in racks if len(racks) > 1]

    def speeds(self, running):
        links = [self.links(job) for job in running]
        sent = [self.ring_bytes(job, job.nodes.total()) for job in running]

        def step(i, bandwidth):
            job = running[i]
            return self.step_time(job, job.nodes.total(), len(job.nodes), bandwidth)

        def on(link):
            return [i for i in range(len(running)) if link in links[i]]

        alone = [min([self.inside] + [self.capacity[kind] for kind, _ in ls]) for ls in links]
        sending = [sent[i] / alone[i] / step(i, alone[i]) for i in range(len(running))]

        def share(i, link):
            capacity, others = self.capacity[link[0]], [j for j in on(link) if j != i]
            if self.sharing == "additive":
                return capacity / (1 + self.contention * sum(sending[j] for j in others))
            q, x = queue([sending[j] * alone[j] / capacity for j in others]), alone[i] / capacity
            return alone[i] / (1 + self.contention * x * q * max(q + 2 * x - 1, 0) / (1 + q))

        steps = [
            step(i, min([self.inside, *(share(i, link) for link in links[i])]))
            for i in range(len(running))
        ]
        speeds = []
        for i, job in enumerate(running):
            usage = [sum(sent[j] / steps[j] for j in on(k)) / self.capacity[k[0]] for k in links[i]]
            stretch = 1 + min(self.contention, 1) * (max([1, *usage]) - 1)
            speeds.append(self.ideal_step(job, job.gpus) / (steps[i] * stretch))
        return speeds

    def allocate(self, present):
        free = self.spec.nodes * self.spec.gpus_per_node
        counts = []
        for job in present:
            counts.append(job.min_gpus if job.min_gpus <= free else 0)
            free -= counts[-1]

        def gain(i):
            job, gpus = present[i], counts[i]
            if not 0 < gpus < job.max_gpus:
                return 0
            steps_left = (job.duration - job.done) / self.ideal_step(job, job.gpus)
            return steps_left * (self.ideal_step(job, gpus) - self.ideal_step(job, gpus + 1))

        while free and present and gain(best := max(range(len(present)), key=gain)) > 0:
            counts[best] += 1
            free -= 1
        return counts

    def place(self, present, counts):
        moved = [(job, n) for job, n in zip(present, counts, strict=True) if n != job.nodes.total()]
        for job, _ in moved:
            job.nodes, job.pause = Counter(), self.pause
        for job, count in sorted(moved, key=lambda pair: -pair[1]):
            while need := count - job.nodes.total():
                free = [
                    self.spec.gpus_per_node - sum(other.nodes[node] for other in present)
                    for node in range(self.spec.nodes)
                ]
                node = free.index(min((n for n in free if n >= need), default=max(free)))
                job.nodes[node] += min(need, free[node])

    def end_times(self, jobs):
        now, future, present = 0.0, list(jobs), []
        while future or present:
            while future and future[0].submit <= now + 1e-9:
                present.append(future.pop(0))
            self.place(present, self.allocate(present))
            running = [job for job in present if job.nodes]
            pairs = list(zip(running, self.speeds(running), strict=True))
            gaps = [job.pause + (job.duration - job.done) / speed for job, speed in pairs]
            elapsed = min(gaps + [job.submit - now for job in future[:1]])
            now += elapsed
            for (job, speed), gap in zip(pairs, gaps, strict=True):
                job.done += speed * max(elapsed - job.pause, 0)
                job.pause = max(job.pause - elapsed, 0)
                if gap <= elapsed + 1e-9:
                    job.end = now
            present = [job for job in present if math.isnan(job.end)]
        return [job.end for job in jobs]

defaults:
  - run
  - _self_
  - policy: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

policies: null
objective: null
replicas: 128
train: {}
scenarios: null
vary: {}
tensorboard: false
callback: null
hosts: {}

hydra:
  help:
    header: |
      sched-jax train: train a network or tune knobs, and write a checkpoint

      policy=NAME         tunes from the scenario's knobs, or from policy.checkpoint=FILE
      policy.KNOB=        holds that knob fixed
      policies=[A,B]      several, or all, each from its defaults
      objective=jct       or utility; each trial runs 128 replicas by default
      hosts=auto          shares the work among the processes of srun; or hosts.coordinator, .count, .rank

      policy=dars, or policy._target_=FILE.py:NAME
                          trains anew, or from policy.checkpoint=FILE; validates on the replicas.
                          seed=N sets the initial weights and the episodes.
                          The same command with the same out goes on after a kill
      train.method=       ppo, sac, actor_critic, clone or evolve
      train.KEY=          episodes batch group updates choices rate temperature horizon bootstrap
                          foresight spread utility_share loads window episode_jobs validations teacher
      scenarios=[A,B]     trains one network in all; an entry may also have keys of its own, as in
                          {trace:FILE,load:0.8} or {scenario:genai,train:{window:96}}
      vary.KEY=[LOW,HIGH] draws a setting for each episode, such as vary.cluster.nic_gbps=[2,20]
      tensorboard=true    logs each validation; callback._target_=FILE.py:NAME gets it too
      policy.space=terms  trains the other space of dars by evolve, from the network that ships

      policy=meta         meta-trains on training tasks; with train.adapt=true, or
                          policy.checkpoint=FILE, it adapts to the scenario's task instead
      policy=harmony      trains in a model of the scenario's task, and adapts in the same ways
      train.KEY=          samples explore bonus window episodes batch rate spread validations adapt
                          steps step_episodes step_rate; for meta also tasks prior prior_updates
      policy=least_interference
                          fits its linear model, to the samples in policy.checkpoint=FILE if given
      train.KEY=          samples explore bonus window

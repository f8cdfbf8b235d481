#!/usr/bin/env bash
# Runs a command beside a real one-node Slurm, then stops it. As root, with Debian's slurm-wlm, munge
# and iproute2:
#
#     tests/slurm.sh make test ARGS=tests/launch/test_slurm.py
#
# srun listens on every address, so all of it runs in a network namespace that has only loopback.
set -euo pipefail

if [[ "${1:?give a command to run}" != --inside ]]; then
    exec unshare --net "$0" --inside "$@"
fi
shift
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, glibc holds that IPv4 is not configured

state=$(mktemp -d)
daemons=()
stop() {
    timeout 10 scancel --user=root || true
    # A step that ends after the controller has gone retries without end, and slurmd waits for it.
    timeout 20 sh -c 'while [ -n "$(squeue --noheader)" ]; do sleep 0.5; done' || true
    kill -KILL "${daemons[@]}" || true
    wait 2>/dev/null
    rm -rf "$state"
}

export SLURM_CONF="$state/slurm.conf" GATES_TEST_SLURM=1
node=$(hostname --short)
# The node claims two GPUs and enough of all else for two jobs of conf/hydra/launcher/slurm.yaml.
cat > "$SLURM_CONF" <<CONF
ClusterName=gates
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MpiDefault=none
KillWait=1
GresTypes=gpu
NodeName=$node NodeAddr=127.0.0.1 CPUs=8 RealMemory=65536 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES State=UP
CONF
ln -s /dev/null "$state/gpu0"
ln -s /dev/zero "$state/gpu1"
echo "Name=gpu File=$state/gpu[0-1]" > "$state/gres.conf"
mkdir "$state/controller" "$state/node"
(umask 077 && head -c 128 /dev/urandom > "$state/munge.key")

trap stop EXIT
munged --foreground --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munged.pid" --seed-file="$state/munge.seed" &> "$state/munged.log" &
daemons+=($!)
sleep 1
slurmctld -D &> "$state/slurmctld.log" &
daemons+=($!)
slurmd -D -N "$node" &> "$state/slurmd.log" &
daemons+=($!)

for _ in {1..30}; do
    sleep 1
    if [[ "$(timeout 5 sinfo --noheader --format=%t 2>/dev/null)" == idle ]]; then
        "$@"
        exit
    fi
done
tail "$state"/*.log >&2
echo "Slurm did not start." >&2
exit 1

#!/usr/bin/env bash
# Start a one-node Slurm on loopback, run the Slurm tests against it, and stop it.
# Run it as root on a machine with no Slurm of its own, after:
#   apt-get install slurmctld slurmd slurm-client munge
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
host=$(hostname -s)
mkdir -p "$scratch/state" "$scratch/spool" /run/munge
export SLURM_CONF=$scratch/slurm.conf IRFAIL_TEST_SLURM=1
cat >"$SLURM_CONF" <<EOF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MaxArraySize=3
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/ctld.pid
SlurmdPidFile=$scratch/d.pid
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=hidden Nodes=ALL Hidden=YES State=UP
EOF
trap 'scancel --me || true; kill $(jobs -p); wait; rm -rf "$scratch"' EXIT
munged -F -f >"$scratch/munged.log" 2>&1 &
sleep 1
slurmctld -D >"$scratch/slurmctld.log" 2>&1 &
slurmd -D >"$scratch/slurmd.log" 2>&1 &
timeout 60 bash -c 'until sinfo --noheader 2>/dev/null | grep -q idle; do sleep 1; done'
"${PYTHON:-.venv/bin/python}" -m pytest tests/test_slurm.py "$@"

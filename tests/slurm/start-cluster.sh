#!/bin/bash
# Runs a two-node SLURM cluster out of the folder $1, until it is killed. The daemons listen on every address, so
# run it in network, mount and PID namespaces of its own.
set -eu
root=$1 proctrack=$2

# With `lo` alone no name resolves.
ip link set lo up
ip link add veth0 type veth peer name veth1
ip address add 192.0.2.1/24 dev veth0
ip link set veth0 up
ip link set veth1 up
echo "127.0.0.1 localhost n1 n2 $(hostname)" >"$root/hosts"
mount --bind "$root/hosts" /etc/hosts

mkdir "$root"/{state,spool-n1,spool-n2}
echo CgroupPlugin=cgroup/v1 >"$root/cgroup.conf"
cat >"$root/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmctldPort=16817
SlurmUser=root
AuthInfo=socket=$root/munge.sock,cred_expire=10
StateSaveLocation=$root/state
SlurmdSpoolDir=$root/spool-%n
SlurmctldPidFile=$root/ctld.pid
SlurmdPidFile=$root/%n.pid
SlurmctldLogFile=$root/ctld.log
SlurmdLogFile=$root/%n.log
ProctrackType=proctrack/$proctrack
KillWait=120
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002
PartitionName=p Nodes=n1,n2 Default=YES OverSubscribe=FORCE:32
SchedulerParameters=sched_interval=2
CONF

mungekey --create --keyfile "$root/munge.key"
munged --force --socket "$root/munge.sock" --key-file "$root/munge.key" --pid-file "$root/munge.pid" \
    --log-file "$root/munge.log" --seed-file "$root/munge.seed"
export SLURM_CONF=$root/slurm.conf
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
touch "$root/started"
wait

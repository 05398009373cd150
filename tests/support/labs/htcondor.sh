# Debian's HTCondor 23.9, which takes no jobs from root. Jobs see the lab's /usr, with python3, and the shared folders.
#
# One partitionable slot claims 64 CPUs, 256 GB and two GPUs (fake). No cgroups: memory is not enforced.
CLIENTS=(condor_{submit,q,history,rm,hold,release,qedit,status,version,config_val})

install_root() {
    bootstrap "$ROOT" --variant=essential --include=condor,iproute2,mount,procps,tini
    ln -s /run/condor.conf "$ROOT/etc/condor/condor_config.local"
}

configure() {
    mkdir "$DIR"/{state/{spool,execute},run/condor}
    chown "$(chroot "$ROOT" id -u condor)" "$DIR"/{log,state/{spool,execute},run/condor}
    cat >"$DIR/run/condor.conf" <<CONF
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
UID_DOMAIN = localhost
FILESYSTEM_DOMAIN = localhost
LOG = $DIR/log
SPOOL = $DIR/state/spool
EXECUTE = $DIR/state/execute
LOCK = /run/condor
SEC_PASSWORD_DIRECTORY = /run/condor
SEC_TOKEN_POOL_SIGNING_KEY_FILE = /run/condor/POOL
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_WRITE = *
# By default it tunes the kernel, makes cgroups, sends mail and hides /tmp from jobs.
ENABLE_KERNEL_TUNING = false
BASE_CGROUP =
MAIL = /bin/true
MOUNT_UNDER_SCRATCH =
STARTD_DETECT_GPUS =
RUNBENCHMARKS = false
NUM_CPUS = 64
MEMORY = 256000
MACHINE_RESOURCE_GPUs = GPU-a, GPU-b
ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES
use FEATURE : PartitionableSlot
# Seconds where a site has minutes.
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 5
PERIODIC_EXPR_INTERVAL = 2
PID_SNAPSHOT_INTERVAL = 1
CONF
}

boot() {
    start master condor_master -f
    wait_for 120 sh -c 'condor_status -af State | grep -q Unclaimed && condor_q'
}

# Debian's Son of Grid Engine 8.1.9. Jobs see the lab's /usr, with python3, and the shared folders.
#
# Queues: all.q (64 slots), short.q (5 minutes at most), closed.q (disabled: never starts a job).
# Parallel environments: smp (one node) and mpi (ranks are started by qrsh). Consumable: gpu (4, fake).
CLIENTS=(qsub qstat qacct qdel qhold qrls qalter qmod qconf qhost)

install_root() {
    # The package must not set up a cluster itself. dma is the smallest mailer; it is never run.
    # shellcheck disable=SC2016  # $1 is mmdebstrap's
    bootstrap "$ROOT" --variant=essential --include=gridengine-master,gridengine-exec,dma,iproute2,mount,procps,python3,tini \
        --essential-hook='echo "gridengine-common shared/gridengineconfig boolean false" | chroot "$1" debconf-set-selections'
    mkdir -p "$ROOT/var/lib/gridengine/default"
}

configure() {
    local common=$DIR/state/cell/common
    mkdir -p "$common" "$DIR"/state/spool/{spooldb,qmaster/job_scripts,execd}
    echo localhost >"$common/act_qmaster"
    sed 's/^admin_user .*/admin_user none/' "$ROOT/usr/share/gridengine/default-bootstrap" >"$common/bootstrap"
    # Debian's defaults, but root may submit and no mail is sent.
    sed -E 's/^(min_[ug]id) .*/\1 0/; s|^mailer .*|mailer /bin/true|; s/^loglevel .*/loglevel log_info/' \
        "$ROOT/usr/share/gridengine/default-configuration" >"$DIR/run/global"
    ln -s ../state/spool/qmaster/messages "$DIR/log/qmaster.messages"
    ln -s ../state/spool/execd/localhost/messages "$DIR/log/execd.messages"
}

boot() {
    local tools=/usr/lib/gridengine defaults=/usr/share/gridengine/util/resources queue
    export SGE_ROOT=/var/lib/gridengine SGE_CELL=default
    mount --bind "$DIR/state/cell" $SGE_ROOT/default
    mount --bind "$DIR/state/spool" /var/spool/gridengine
    $tools/spoolinit berkeleydb libspoolb /var/spool/gridengine/spooldb init
    $tools/spooldefaults configuration /run/global
    $tools/spooldefaults complexes $defaults/centry
    $tools/spooldefaults usersets $defaults/usersets
    $tools/spooldefaults managers root
    start qmaster env SGE_ND=1 sge_qmaster
    wait_for 90 qconf -sh

    qconf -as localhost
    qconf -ssconf | sed -E 's/^(flush_(submit|finish)_sec) .*/\1 1/; s/^(schedd_job_info) .*/\1 true/
        s/^(schedule_interval) .*/\1 0:0:2/; s/^(queue_sort_method) .*/\1 seqno/' >/run/edit
    qconf -Msconf /run/edit
    { qconf -sc && echo 'gpu gpu INT <= YES YES 0 0'; } >/run/edit
    qconf -Mc /run/edit
    printf '%s\n' 'pe_name smp' 'slots 999' {,x}'user_lists NONE' {start,stop}'_proc_args NONE' \
        "allocation_rule \$pe_slots" 'control_slaves FALSE' 'job_is_first_task TRUE' 'urgency_slots min' \
        'accounting_summary FALSE' 'qsort_args NONE' >/run/edit
    qconf -Ap /run/edit
    sed -i -E 's/^(pe_name) .*/\1 mpi/; s/^(allocation_rule) .*/\1 $fill_up/; s/^(control_slaves) .*/\1 TRUE/
        s/^(job_is_first_task) .*/\1 FALSE/' /run/edit
    qconf -Ap /run/edit
    start execd env SGE_ND=1 sge_execd
    for queue in all:0:INFINITY short:1:0:5:0 closed:2:INFINITY; do
        IFS=: read -r queue order limit <<<"$queue"
        qconf -sq | sed -E "s/^(qname) .*/\1 $queue.q/; s/^(hostlist) .*/\1 localhost/; s/^(slots) .*/\1 64/
            s/^(seq_no) .*/\1 $order/; s/^(h_rt) .*/\1 $limit/; s/^(pe_list) .*/\1 smp mpi/
            s/^(load_thresholds) .*/\1 NONE/" >/run/edit
        qconf -Aq /run/edit
    done
    qmod -d closed.q
    wait_for 90 qconf -mattr exechost complex_values gpu=4 localhost
    wait_for 90 sh -c 'qstat -f -q all.q | grep -q " lx-[a-z0-9]* *$"' # known to the master, in no bad state
}

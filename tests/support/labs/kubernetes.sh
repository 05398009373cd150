# Kubernetes 1.34 from conda-forge, with Debian's etcd, containerd and runc. Needs micromamba and cgroup v1.
#
# One host port on 127.0.0.1 leads to the API; DIR/run/kubeconfig is the administrator's.
# The only image is lab.invalid/python:1 (Debian's python3, bash and coreutils), made here.
# The node offers the real CPUs and memory of the host, and memory limits are enforced.
# Pods have loopback only: no Services, no DNS. hostPath volumes can name the shared folders.
CLIENTS=()

install_root() {
    bootstrap "$ROOT" --variant=essential --include=containerd,runc,etcd-server,iproute2,mount,openssl,socat,tini
    micromamba create -y -q -p "$ROOT/opt/k8s" --override-channels -c conda-forge \
        kubernetes-{server,node,client}=1.34
    ln -sr "$ROOT"/opt/k8s/bin/kube* "$ROOT/usr/local/bin/"
    mkdir -p "$ROOT"/{opt/cni/bin,opt/image,var/lib/{containerd,kubelet,cni}}

    # A network plugin that gives a pod nothing but its own loopback.
    cat >"$ROOT/opt/cni/bin/loopback" <<'SCRIPT'
#!/bin/sh
cat >/dev/null
[ "$CNI_COMMAND" = ADD ] || exit 0
nsenter --net="$CNI_NETNS" ip link set lo up
echo '{"cniVersion": "0.3.1", "ips": [{"version": "4", "address": "127.0.0.1/8"}]}'
SCRIPT
    chmod +x "$ROOT/opt/cni/bin/loopback"

    # The image, in `docker save` format. Its default command also serves as the pod's pause.
    bootstrap "$ROOT/opt/image/root" --variant=extract --include=base-files,bash,dash,coreutils,grep,gzip,sed,tar,python3
    cd "$ROOT/opt/image"
    tar -C root --exclude=./usr/share/{doc,locale,man} --exclude=./{dev,var/cache,var/lib/apt}/* -cf layer.tar .
    printf '{"architecture": "%s", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]},
        "config": {"Env": ["PATH=/usr/bin"], "Cmd": ["sleep", "infinity"]}}' \
        "$(dpkg --print-architecture)" "$(sha256sum layer.tar | cut -c1-64)" >config.json
    echo '[{"Config": "config.json", "RepoTags": ["lab.invalid/python:1"], "Layers": ["layer.tar"]}]' >manifest.json
    tar -cf ../image.tar manifest.json config.json layer.tar
    cd / && rm -rf --one-file-system "$ROOT/opt/image"
}

configure() {
    local run=$DIR/run token port
    until port=$((32100 + RANDOM % 600)) && ! grep -qs ":$(printf %04X $port) " /proc/net/tcp{,6}; do :; done
    echo "$port" >"$run/port"
    token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
    (umask 077 && echo "$token,admin,admin,system:masters" >"$run/tokens.csv")
    (umask 077 && cat >"$run/kubeconfig") <<CONF
{apiVersion: v1, kind: Config, current-context: lab,
 clusters: [{name: lab, cluster: {server: "https://127.0.0.1:$port", certificate-authority: $run/tls.crt}}],
 users: [{name: admin, user: {token: "$token"}}],
 contexts: [{name: lab, context: {cluster: lab, user: admin, namespace: default}}]}
CONF
    cat >"$run/kubelet.yaml" <<CONF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 127.0.0.1
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: false}, webhook: {enabled: true}}
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
makeIPTablesUtilChains: false
oomScoreAdj: 0
podLogsDir: $DIR/log/pods
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
CONF
    cat >"$run/containerd.toml" <<CONF
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.invalid/python:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/opt/cni/bin", conf_dir = "/run/cni.d"}
CONF
    mkdir "$run/cni.d"
    echo '{"cniVersion": "0.3.1", "name": "lab", "type": "loopback"}' >"$run/cni.d/lab.conf"
    ln -s "$ROOT/opt/k8s/bin/kubectl" "$DIR/bin/kubectl"

    # One new cgroup below the caller's own in each hierarchy; the lab sees it as the top.
    local controllers own group
    while IFS=: read -r _ controllers own; do
        [[ $controllers ]] || continue
        group=/sys/fs/cgroup/${controllers#name=}${own%/}/kubernetes-lab.$$
        mkdir "$group" && echo "$group" >>"$DIR/cgroups"
        [[ $controllers != cpuset ]] || cp "$group"/../cpuset.{cpus,mems} "$group"
    done </proc/self/cgroup
    [[ -s $DIR/cgroups ]] || die "needs cgroup v1"
}

boot() {
    local name port
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while IFS=: read -r _ name _; do
        [[ $name ]] || continue
        mkdir "/sys/fs/cgroup/${name#name=}"
        mount -t cgroup -o "${name/#name=/none,name=}" cgroup "/sys/fs/cgroup/${name#name=}"
    done </proc/self/cgroup
    for name in containerd kubelet cni; do
        mkdir "$DIR/state/$name" && mount --bind "$DIR/state/$name" "/var/lib/$name"
    done
    mount -t tmpfs tmpfs /var/log
    # kubelet insists on these values. Show it plain files, so that the host's stay as they are.
    for name in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${name#*=}" >"/run/${name##*/}" && mount --bind "/run/${name##*/}" "/proc/sys/${name%=*}"
    done

    port=$(</run/port)
    export KUBECONFIG=/run/kubeconfig HOME=/run
    openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=lab -addext subjectAltName=IP:127.0.0.1 \
        -keyout /run/tls.key -out /run/tls.crt 2>/dev/null
    openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /O=system:masters/CN=apiserver \
        -keyout /run/client.key -out /run/client.crt 2>/dev/null
    start etcd etcd --data-dir="$DIR/state/etcd" --unsafe-no-fsync # its defaults are localhost
    start containerd containerd --config=/run/containerd.toml
    # It comes back when a test ends it.
    start apiserver bash -c 'while :; do "$@"; sleep 1; done' again kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port="$port" \
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
        --tls-cert-file=/run/tls.crt --tls-private-key-file=/run/tls.key \
        --token-auth-file=/run/tokens.csv --authorization-mode=RBAC --service-cluster-ip-range=127.1.0.0/24 \
        --service-account-issuer=lab --service-account-{key,signing-key}-file=/run/tls.key \
        --kubelet-client-certificate=/run/client.crt --kubelet-client-key=/run/client.key
    start relay socat UNIX-LISTEN:/run/api.sock,fork,backlog=512 "TCP:127.0.0.1:$port"
    wait_for 60 ctr version
    ctr --namespace k8s.io images import /opt/image.tar
    wait_for 120 kubectl get --raw /readyz
    start controller kube-controller-manager --kubeconfig=$KUBECONFIG --secure-port=0 --leader-elect=false \
        --root-ca-file=/run/tls.crt --flex-volume-plugin-dir=/run/flex
    start scheduler kube-scheduler --kubeconfig=$KUBECONFIG --secure-port=0 --leader-elect=false
    start kubelet kubelet --kubeconfig=$KUBECONFIG --config=/run/kubelet.yaml --hostname-override=127.0.0.1 \
        --client-ca-file=/run/client.crt --volume-plugin-dir=/run/flex
    wait_for 90 kubectl get serviceaccount default
    wait_for 90 kubectl wait --for=condition=Ready node/127.0.0.1
}

# The host's end of the API. It lives in the lab's PID namespace, so it ends with the lab.
after_up() {
    nsenter --target "$(<"$DIR/init.pid")" --mount --pid setsid --fork /usr/bin/socat \
        "TCP-LISTEN:$(<"$DIR/run/port"),bind=127.0.0.1,reuseaddr,fork,backlog=512" UNIX:/run/api.sock \
        </dev/null >>"$DIR/log/relay.log" 2>&1
    wait_for 60 "$DIR/bin/kubectl" --kubeconfig="$DIR/run/kubeconfig" get --raw /readyz
}

after_down() {
    local group
    [[ -e $DIR/.$NAME-lab && -e $DIR/cgroups ]] || return 0
    while read -r group; do
        [[ ! -d $group ]] || wait_for 15 find "$group" -depth -type d -delete || die "$group is in use"
    done <"$DIR/cgroups"
    rm "$DIR/cgroups"
}

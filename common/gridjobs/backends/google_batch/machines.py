"""The machines that a job runs on: Google's `allocation_policy`."""

from __future__ import annotations

from typing import Any

from gridjobs.backends.google_batch.options import Options
from gridjobs.model import JobSpec, merge, same_card
from gridjobs.model.errors import InvalidSpec

_CARDS = (
    *(f"nvidia-tesla-{card}" for card in ("t4", "p4", "p100", "v100", "a100")),
    *(f"nvidia-{card}" for card in ("l4", "a100-80gb", "h100-80gb", "h100-mega-80gb", "h200-141gb", "b200")),
)


def _card(name: str) -> str:
    card = name if name.startswith("nvidia-") else next((card for card in _CARDS if same_card(name, card)), None)
    if card is None:
        raise InvalidSpec(f"No GPU is known as {name!r}; give Google's own name for it, such as 'nvidia-l4'")
    return card


def _instance(spec: JobSpec, options: Options, given: dict[str, Any], tasks_per_vm: int) -> dict[str, Any]:
    policy: dict[str, Any] = {}
    if options.machine_type:
        policy["machine_type"] = options.machine_type
    if spec.spot is not None:
        policy["provisioning_model"] = "SPOT" if spec.spot else "STANDARD"
    instance = dict(given)
    if options.instance_template:
        instance["instance_template"] = options.instance_template
    if "instance_template" in instance:
        if policy or spec.gpus or "policy" in instance:
            raise InvalidSpec(
                "An instance template sets the machine type, GPUs and Spot itself, so none can be given beside it; "
                "the option gpu_drivers installs drivers for its GPUs"
            )
    elif spec.gpus:
        if not spec.gpu_type:
            raise InvalidSpec(
                "Google Batch needs gpu_type, such as 'l4'; for a machine type with GPUs built in, leave gpus out "
                "and set the option gpu_drivers"
            )
        policy["accelerators"] = [{"type_": _card(spec.gpu_type), "count": spec.gpus * tasks_per_vm}]
        instance["install_gpu_drivers"] = True
    if options.gpu_drivers is not None:
        instance["install_gpu_drivers"] = options.gpu_drivers
    return merge(instance, {"policy": policy}) if policy else instance


def allocation_policy(spec: JobSpec, options: Options, tasks_per_vm: int) -> dict[str, Any]:
    policy: dict[str, Any] = dict(options.job.get("allocation_policy", {}))
    first, *others = policy.get("instances") or [{}]
    if instance := _instance(spec, options, first, tasks_per_vm):
        policy["instances"] = [instance, *others]
    if options.network or options.subnetwork:
        interface: dict[str, Any] = options.model_dump(include={"network", "subnetwork"}, exclude_none=True)
        if options.external_ip is False:
            interface["no_external_ip_address"] = True
        policy["network"] = {"network_interfaces": [interface]}
    if options.service_account:
        policy = merge(policy, {"service_account": {"email": options.service_account}})
    return policy

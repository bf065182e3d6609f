"""The Kubernetes example. test_server.py finds the dashboard's and the alerts' series in a real server."""

import json
import re
from pathlib import Path

import yaml
from support.command import succeed

from kvcompress.connectors.vllm.settings import Settings
from kvcompress.storage.registry import open_url

ROOT = Path(__file__).parents[1]


def test_the_examples_settings_are_sound_and_name_its_own_secrets_and_service(tmp_path):
    server, _, _, service = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = server["spec"]["template"]["spec"]["containers"]
    succeed("store", "keygen", "-o", tmp_path / "kv.key")
    (tmp_path / "password").write_text("secret")
    config = json.loads(container["args"][0].replace(container["volumeMounts"][0]["mountPath"], str(tmp_path)))
    names = [open_url(url).name for url in Settings.of(config["kv_connector_extra_config"]).urls]
    assert names[1] == f"valkey://{service['metadata']['name']}:{service['spec']['ports'][0]['port']}/0"


def test_the_manual_says_what_to_do_about_each_alert():
    (group,) = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"]
    page = (ROOT / "docs/guides/deployment.md").read_text().partition("## Alerts")[2].partition("##")[0]
    assert {rule["alert"] for rule in group["rules"]} == {f"KVCompress{n}" for n in re.findall(r"`([A-Z]\w+)`", page)}

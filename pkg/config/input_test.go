package config_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/yaml"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

const agent = `apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app: agent}
  template:
    metadata:
      labels: {app: agent}
    spec:
      containers:
        - name: agent
          image: agent:1
`

var csi = strings.ReplaceAll(agent, "agent", "csi")

type files = map[string]string

func parse(data files) (*config.Input, error) {
	return config.Parse(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "home"}, Data: data})
}

func mustParse(t *testing.T, data files) *config.Input {
	t.Helper()
	in, err := parse(data)
	if err != nil {
		t.Fatal(err)
	}
	return in
}

func asJSON(manifest string) string {
	text, err := yaml.YAMLToJSON([]byte(manifest))
	if err != nil {
		panic(err)
	}
	return string(text)
}

func asUTF16(text string) string {
	var b []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		b = append(b, byte(unit), byte(unit>>8))
	}
	return string(b)
}

func edited(old, text string) string { return strings.Replace(agent, old, text, 1) }

var forms = map[string]string{
	"several documents": "# Ours\n---\n" + agent + "--- # the plugin\n---\n\n---\n" + csi + "...\n",
	"BOM and CRLF":      "\ufeff" + strings.ReplaceAll(agent+"---\n"+csi, "\n", "\r\n"),
	"joined with cat":   "\ufeff" + agent + "\ufeff---\n" + csi,
	"UTF-16":            asUTF16(agent + "---\n" + csi),
	"no last line end":  agent + "---\n" + strings.TrimSpace(csi),
	"a JSON stream":     asJSON(agent) + "\n" + asJSON(csi),
	"a List":            fmt.Sprintf("{\n\t\"apiVersion\": \"v1\", \"kind\": \"List\",\n\t\"items\": [%s, %s]}", asJSON(csi), asJSON(agent)),
	"kubectl get": edited("  name: agent\n", `  name: agent
  namespace: home
  uid: 0b5c
  resourceVersion: "7"
  generation: 3
  creationTimestamp: "2026-01-01T00:00:00Z"
  annotations:
    deprecated.daemonset.template.generation: "3"
    kubectl.kubernetes.io/last-applied-configuration: "{}"
`) + "status: {numberReady: 3, fieldOfALaterRelease: 1}\n---\n" + csi,
}

func TestFormDoesNotMatter(t *testing.T) {
	want := mustParse(t, files{"any key": agent + "---\n" + csi})
	for name, text := range forms {
		if diff := cmp.Diff(want, mustParse(t, files{"any key": text})); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestSettings(t *testing.T) {
	in := mustParse(t, files{"a": agent, "b": csi + "---\n{kind: Service, metadata: {name: extra}}", "config.yaml": `
gate:
  taint: example.com/starting:NoExecute
  require: [home/agent]
  csiDrivers: [csi.example.com]
  ifIneligible: skip
  schedulingTimeout: 90s
  readinessTimeout:
  onTimeout: remove
  placement: builtin
  dryRun: true
rollout: {canaryNodes: 10%, canarySoak: 1m, onFailure: pause, maxShrink: 3, maxFailed: 5%}
daemonSets:
  csi:
    rollout: {canaryNodes: "2", progressDeadline: 1h, surgeFallback: replace, paused: true, watch: 0s}
`})
	minutes := func(n float64) metav1.Duration {
		return metav1.Duration{Duration: time.Duration(n * float64(time.Minute))}
	}
	shared := config.Rollout{
		CanaryNodes: intstr.FromString("10%"), CanarySoak: minutes(1), ProgressDeadline: minutes(10),
		OnFailure: config.FailurePause, SurgeFallback: config.FallbackSkip, MaxShrink: intstr.FromInt32(3),
		MaxFailed: intstr.FromString("5%"), Watch: minutes(30),
	}
	own := shared
	own.Watch = minutes(0)
	own.CanaryNodes, own.ProgressDeadline, own.SurgeFallback, own.Paused = intstr.FromInt32(2), minutes(60), config.FallbackReplace, true
	want := &config.Input{
		Gate: config.Gate{
			Taint: corev1.Taint{Key: "example.com/starting", Effect: corev1.TaintEffectNoExecute}, Require: []string{"home/agent"}, CSIDrivers: []string{"csi.example.com"},
			IfIneligible: config.IneligibleSkip, SchedulingTimeout: minutes(1.5), ReadinessTimeout: minutes(10),
			OnTimeout: config.TimeoutRemove, Placement: config.PlacementBuiltin, DryRun: true,
		},
		DaemonSets: []config.DaemonSet{
			{Manifest: in.DaemonSets[0].Manifest, Source: "a", Required: true, Rollout: shared},
			{Manifest: in.DaemonSets[1].Manifest, Source: "b", Rollout: own},
		},
		NotApplied: []string{"Service extra"},
	}
	if diff := cmp.Diff(want, in); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func aliasBomb() string {
	text := "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 30; i++ {
		text += fmt.Sprintf("a%d: &a%d [%s]\n", i, i, strings.Repeat(fmt.Sprintf("*a%d,", i-1), 10))
	}
	return text
}

func settings(text string) files { return files{"a": agent, "config.yaml": text} }

var mistakes = []struct {
	data files
	want string
}{
	{files{}, "holds no DaemonSet; add a manifest"},
	{files{"a": edited("  name", "\tname")}, "a, line 4: a tab is used for indentation; indent with spaces"},
	{files{"a": csi + "---\n" + edited("image:", "imagee:")}, `a, line 29, spec.template.spec.containers[0].imagee: unknown field`},
	{files{"a": edited("agent:1", "[1]")}, "line 14, spec.template.spec.containers[0].image"},
	{files{"a": agent + "          resources: {limits: {memory: 1 GB}}\n"}, "line 15, spec.template.spec.containers[0].resources.limits.memory"},
	{files{"a": agent + "          image: agent:2\n"}, "a, line 15"},
	{files{"a": agent + csi}, "a, line 15"},
	{files{"a": agent, "b": agent}, "b, line 4, metadata.name: DaemonSet home/agent is also in a"},
	{files{"a": edited("DaemonSet", "Daemonset")}, "write DaemonSet"},
	{files{"a": edited("apps/v1", "extensions/v1beta1")}, "write apps/v1"},
	{files{"a": edited("matchLabels: {app: agent}", "matchLabels: {app: other}")}, "does not match the pod template's labels"},
	{files{"a": agent, "settings.yaml": "gate: {}"}, "put settings under the key config.yaml"},
	{files{"config.yaml": agent}, "give the manifest any other key"},
	{files{"a": edited("kind: ", "kind:\u00a0")}, "a, line 2: a no-break space"},
	{files{"a": "\x00\xff"}, "save the file as UTF-8"},
	{files{"a": aliasBomb()}, "use fewer aliases"},
	{files{"a": "a: &a [*a]"}, "nested more than 100 deep"},
	{files{"a": "a: " + strings.Repeat("[", 200) + strings.Repeat("]", 200)}, "nested more than 100 deep"},
	{files{"a": agent + strings.Repeat("#", 1<<20)}, "the limit is 1048576"},
	{settings("gate:\n  readinessTimeout: 10 minutes"), `config.yaml, line 2, gate.readinessTimeout: "10 minutes" is no duration; write a number and a unit`},
	{settings("gate: {schedulingTimeout: 0s}"), "out of range"},
	{settings("gate: {ontimeout: remove}"), "onTimeout"},
	{settings("gate: {onTimeout: delete}"), "write keep or remove"},
	{settings("gate: {require: agent}"), "write it as [first, second]"},
	{settings("gate: {require: [agnet]}"), "name one of home/agent"},
	{settings("gate: {taint: ':NoSchedule'}"), "no valid taint key"},
	{settings("gate: {taint: a=b}"), "needs the effect NoSchedule or NoExecute"},
	{settings("gate: {taint: 'node.kubernetes.io/not-ready:NoSchedule'}"), "Kubernetes itself"},
	{settings("gate: {taint: 'a:NoExecute'}"), "set gate.placement: builtin"},
	{settings("rollout: {canaryNodes: 101%}"), "a percentage from 0% to 100%"},
	{settings("rollout: {canaryNodes: 0, canarySoak: 1m}"), "no canary to soak"},
	{settings("daemonSets: {other: {}}"), `no DaemonSet "other"`},
	{settings("gate:\n  rules:\n    nodes: a=b"), "line 2, gate.rules: this is not a list of rules; start each rule with a dash"},
	{settings("gate:\n  rules:\n  - daemonSets: [agent]\n  - nodes: pool=gpu"), "line 4, gate.rules[1]: this rule asks for nothing"},
	{settings("gate:\n  rules:\n  - nodes: !spot\n    daemonSets: [agent]"), "line 3: YAML drops a word that starts with !; put the value in quotes"},
	{settings("gate:\n  rules:\n  - nodes: ! spot\n    daemonSets: [agent]"), "put the value in quotes"},
	{settings("gate:\n  rules:\n  - nodes: ! \"spot\"\n    daemonSets: [agent]"), "with the ! inside them"},
	{settings("gate:\n  rules:\n  - nodes: &a\n      ! spot\n    daemonSets: [agent]"), "put the value in quotes"},
	{settings("gate:\n  rules:\n  - nodes: &a ! spot\n    daemonSets: [agent]"), "put the value in quotes"},
	{settings("gate:\n  rules:\n  - nodes: &a # on demand\n      ! spot\n    daemonSets: [agent]"), "line 3: YAML drops"},
	{settings("gate:\n  rules:\n  - <<: {nodes: ! spot}\n    daemonSets: [agent]"), "line 3: YAML drops"},
	{settings("gate:\n  rules:\n  - resources: [&a ! spot]\n    nodes: *a"), "line 3: YAML drops"},
	{settings("gate:\n  rules:\n  - conditions: [A=True, ! B=True]"), "line 3: YAML drops"},
	{settings("# a\u2028\ngate:\n  rules:\n  - nodes: ! spot\n    daemonSets: [agent]"), "YAML drops"},
	{settings("gate:\n  rules:\n  - resources: [cpu]\n    nodes: !\u2028      spot"), "line 4: YAML drops"},
	{settings("gate:\n  rules:\n  - resources: [cpu]\n    nodes: !<!> spot"), "line 4: YAML drops"},
	{settings("gate:\n  rules:\n  - resources: [cpu]\n    nodes: !!spot, pool=gpu"), "line 4: YAML drops"},
	{settings("gate:\n  rules:\n  - resources: [cpu]\n    nodes: !spot, !gpu"), "line 4: YAML drops"},
	{settings("gate:\n  rules:\n  - {nodes: !spot, resources: [cpu]}"), "line 3: YAML drops"},
	{settings("gate:\n  rules:\n  - conditions: [!KernelDeadlock=True]"), "line 3: YAML drops"},
	{settings("gate:\n  rules:\n  - !\n    resources: [cpu]"), "line 4: YAML drops a word that starts with !; remove the ! on this line or just above it"},
	{settings("gate:\n  rules:\n  - nodes: !spot, pool=gpu\n    daemonSets: [agent]"), "put the value in quotes"},
	{settings("gate:\n  rules:\n  - resources: [cpu]\n    daemonSets:"), "line 4, gate.rules[0].daemonSets: this field has no value"},
	{settings("gate:\n  rules:\n  - nodes:\n    daemonSets: [agent]"), "gate.rules[0].nodes: this field has no value"},
	{settings("gate:\n  rules:\n  - nodes: ''\n    daemonSets: [agent]"), "the selector is empty"},
	{settings("gate: {rules: [{nodes: {pool: gpu}, daemonSets: [agent]}]}"), "a selector is one line of text; write it as for `kubectl -l`"},
	{settings("gate: {rules: [{nodes: 'pool: gpu', daemonSets: [agent]}]}"), `invalid selector "pool: gpu"`},
	{settings("gate: {rules: [{daemonSets: [aws-node]}]}"), "name one of home/agent, or write another team's DaemonSet as NAMESPACE/NAME"},
	{settings("gate: {rules: [{anyOf: [a/b/c]}]}"), `gate.rules[0].anyOf[0]: invalid DaemonSet name "a/b/c"`},
	{settings("gate: {rules: [{daemonsets: [agent]}]}"), `did you mean "daemonSets"?`},
	{settings("gate: {rules: [{daemonSets: agent}]}"), "write it as [first, second]"},
	{settings("gate: {rules: [{conditions: [Healthy=Yes]}]}"), "the status is True, False or Unknown"},
	{settings("gate: {rules: [{resources: [nvidia.com/gpu: 1]}]}"), "write only the name"},
	{settings("gate: {rules: [{csiDrivers: [null]}]}"), "no CSI driver name"},
	{settings("gate: {regate: true}"), "write each field as"},
	{settings("gate: {regate: {afterUnready: 2}}"), "no duration"},
	{settings("gate: {regate: {afterReboot: true, maxNodes: 0}}"), "at least one node"},
	{settings("gate:\n  onTimeout: remove\n  regate: {afterReboot: true}"), "line 3, gate.regate: with onTimeout: remove"},
	{settings("gate: {taint: 'a:NoExecute', placement: builtin, regate: {afterUnready: 1m}}"), "would evict its workloads"},
	{files{"config.yaml": "gate: {rules: [{readinessTimeout: 1h}]}"}, "holds no DaemonSet"},
	{files{"config.yaml": "gate: {require: [agent], rules: [{daemonSets: [a/b]}]}"}, "add its manifest"},
	{settings("gate: {}\ngate: {}"), "config.yaml, line 2"},
	{files{"a": agent + "          ports: [{containerPort: 80, hostPort: 80}]\n  updateStrategy: {rollingUpdate: {maxSurge: 1}}\n"}, "surgeFallback: replace"},
}

func TestMistakesAreNamedWithTheirMend(t *testing.T) {
	for _, m := range mistakes {
		if in, err := parse(m.data); in != nil || err == nil || !strings.Contains(err.Error(), m.want) {
			t.Errorf("want an error with %q, got: %v", m.want, err)
		}
	}
}

func TestSecretsAreNeverEchoed(t *testing.T) {
	for _, values := range []string{"{key: hunter2}", "{key: *hunter2}", "{key: !!int hunter2}", "{hunter2: a, hunter2: b}", "{key: \"hunter2}", "{? [hunter2]: x}"} {
		_, err := parse(files{"a": agent, "b": "kind: Secret\nmetadata: {name: keys}\nstringData: " + values})
		if err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v", values, err)
		}
	}
}

func TestDroppingARequiredDaemonSetMustBeMeant(t *testing.T) {
	both := mustParse(t, files{"a": agent, "b": csi})
	if err := config.CheckChange(both, mustParse(t, files{"a": agent})); err == nil || !strings.Contains(err.Error(), "gate.require: [home/agent]") {
		t.Errorf("a truncated ConfigMap gave: %v", err)
	}
	if err := config.CheckChange(both, mustParse(t, settings("gate: {require: [agent]}"))); err != nil {
		t.Error(err)
	}
}

// FuzzParse holds the reader to this: input is refused with problems that each
// have a mend, or accepted in a form that reads back the same.
func FuzzParse(f *testing.F) {
	for _, text := range forms {
		f.Add(text, "gate: {require: [agent]}\nrollout: {canaryNodes: 5%}")
		f.Add(text, mixedFleet)
	}
	for _, m := range mistakes {
		if len(m.data["a"]) < 10_000 {
			f.Add(m.data["a"], m.data["config.yaml"])
		}
	}
	f.Fuzz(func(t *testing.T, manifests, settings string) {
		in, err := parse(files{"a": manifests, "config.yaml": settings})
		if err != nil {
			problems, _ := errors.AsType[config.Problems](err)
			if in != nil || len(problems) == 0 || slices.ContainsFunc(problems, func(p config.Problem) bool { return p.Cause == "" || p.Mend == "" }) {
				t.Fatalf("refused with %#v", err)
			}
			return
		}
		var gate config.Gate
		if err := json.Unmarshal(patch.JSON(in.Gate), &gate); err != nil || string(patch.JSON(gate)) != string(patch.JSON(in.Gate)) {
			t.Fatalf("%s reads back otherwise: %v", patch.JSON(in.Gate), err)
		}
		for _, ds := range in.DaemonSets {
			text, err := json.Marshal(ds.Manifest)
			if err != nil {
				t.Fatal(err)
			}
			again := mustParse(t, files{"a": string(text), "config.yaml": "rollout: {surgeFallback: replace}"})
			if !equality.Semantic.DeepEqual(ds.Manifest.Spec, again.DaemonSets[0].Manifest.Spec) {
				t.Fatalf("%s reads back otherwise", text)
			}
		}
	})
}

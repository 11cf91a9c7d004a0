package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"sigs.k8s.io/yaml"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

const examples = "../../../../examples"

func run(t *testing.T, stdin string, args ...string) (string, error) {
	// None of these may need a cluster.
	t.Setenv("KUBECONFIG", os.DevNull)
	streams, in, out, _ := genericiooptions.NewTestIOStreams()
	in.WriteString(stdin)
	root := &cobra.Command{SilenceErrors: true, SilenceUsage: true}
	root.AddCommand(Commands(streams)...)
	root.SetArgs(args)
	err := root.ExecuteContext(t.Context())
	return out.String(), err
}

func mustRun(t *testing.T, stdin string, args ...string) string {
	t.Helper()
	out, err := run(t, stdin, args...)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func example(t *testing.T, name string) string {
	text, err := os.ReadFile(examples + "/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestImportKeepsFilesAsWritten(t *testing.T) {
	out := mustRun(t, "", "import", "-f", examples, "-n", "home")
	var cm corev1.ConfigMap
	if err := yaml.UnmarshalStrict([]byte(out), &cm); err != nil {
		t.Fatal(err)
	}
	want := map[string]string{"agent.yaml": example(t, "agent.yaml"), "csi.yaml": example(t, "csi.yaml"), "config.yaml": example(t, "config.yaml")}
	if diff := cmp.Diff(want, cm.Data); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
	if got := mustRun(t, out, "validate", "-f", "-"); got != "Valid: home/agent, home/csi\n" {
		t.Errorf("validate said %q", got)
	}
}

func TestPassthroughLosesNothing(t *testing.T) {
	const secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: keys}\nstringData:\n  key: |\n    hunter2\n    ---\n    $(x) %s"
	rendered := example(t, "agent.yaml") + "---\n" + example(t, "csi.yaml") + "---\n" + secret
	if out := mustRun(t, rendered, "import", "-f", "-"); strings.Contains(out, "hunter2") {
		t.Errorf("the ConfigMap has a Secret's value:\n%s", out)
	}
	for _, format := range []string{"yaml", "json"} {
		objects, err := file{content: []byte(mustRun(t, rendered, "import", "-f", "-", "--passthrough", "-o", format, "agent"))}.objects()
		if err != nil || len(objects) != 3 {
			t.Fatalf("%s: got %d objects: %v", format, len(objects), err)
		}
		var got corev1.Secret
		if err := json.Unmarshal(objects[2].JSON, &got); err != nil || objects[1].Name != "csi" || got.StringData["key"] != "hunter2\n---\n$(x) %s" {
			t.Errorf("%s: got %s and %q: %v", format, objects[1].Name, got.StringData, err)
		}
	}
}

func TestImportNeverTakesTheSettingsKey(t *testing.T) {
	named := strings.Replace(example(t, "agent.yaml"), "name: agent", "name: config", 1)
	if out := mustRun(t, named, "import", "-f", "-"); strings.Contains(out, config.SettingsKey) {
		t.Errorf("got:\n%s", out)
	}
}

func TestOfflineMessages(t *testing.T) {
	agent, csi := example(t, "agent.yaml"), example(t, "csi.yaml")
	for _, c := range []struct {
		stdin, args, want string
		fails             bool
	}{
		{"", "validate", "-f FILE", true},
		{"", "validate -f absent.yaml", "check the path", true},
		{"", "validate -f -", "holds no DaemonSet", true},
		{"", "validate -f - -o xml", "write json or yaml", true},
		{strings.Replace(agent, "port: 5555", "port: 99999", 1), "validate -f -", "standard input, spec.template.spec.containers[0].readinessProbe.httpGet.port", true},
		{strings.Replace(agent, "maxSurge: 1", "maxSurge: 0", 1), "validate -f - -o json", `"valid": false`, true},
		{strings.Replace(csi, "maxUnavailable: 10%", "maxUnavailable: 0, maxSurge: 1", 1), "validate -f -", "fight over one socket", false},
		{agent, "import -f - csi", "no DaemonSet csi", true},
		{"", "import --passthrough", "add -f FILE", true},
		{"kind: Service", "import -f -", "hold no DaemonSet", true},
		{strings.Replace(agent, "image:", "imagee:", 1), "import -f -", "unknown field", true},
	} {
		out, err := run(t, c.stdin, strings.Fields(c.args)...)
		if err != nil {
			out += err.Error()
		}
		if (err != nil) != c.fails || !strings.Contains(out, c.want) {
			t.Errorf("%s: want %q, got %q (failed: %t)", c.args, c.want, out, err != nil)
		}
	}
}

func TestValidateWarnsOfSettingsThatOpenNoNode(t *testing.T) {
	selecting := func(name, placement string) string {
		return fmt.Sprintf(`{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: %[1]s}, spec: {selector: {matchLabels: {app: %[1]s}},
  template: {metadata: {labels: {app: %[1]s}}, spec: {priorityClassName: high, containers: [{name: c, image: i}], %s}}}}`+"\n---\n", name, placement)
	}
	manifests := selecting("linux", "nodeSelector: {os: linux}") + selecting("other", `affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [
  {matchExpressions: [{key: os, operator: NotIn, values: [linux]}]}, {matchExpressions: [{key: os, operator: DoesNotExist}]}]}}}`)
	for gate, want := range map[string]string{
		"{}":                   "no node can open: every node waits for default/linux, default/other",
		"{ifIneligible: skip}": "",
		"{ifIneligible: skip, rules: [{conditions: [ready=True]}]}":                                                       "write Ready",
		"{ifIneligible: skip, rules: [{resources: [cpu, hugepages-2Mi, gpu]}]}":                                           "no node has the resource gpu",
		"{ifIneligible: skip, dryRun: true}":                                                                              "gate.dryRun is set",
		"{rules: [{daemonSets: [linux, other]}]}":                                                                         "",
		"{rules: [{nodes: os=windows, daemonSets: [other]}]}":                                                             "every node waits for default/linux",
		"{rules: [{nodes: os=windows, daemonSets: [other]}, {nodes: os, daemonSets: [linux]}]}":                           "",
		"{rules: [{nodes: pool=a, daemonSets: [other]}, {nodes: 'pool=a,big', daemonSets: [linux]}]}":                     "gate.rules[1]",
		"{rules: [{nodes: pool=a, anyOf: [linux, other]}]}":                                                               "",
		"{ifIneligible: skip, rules: [{nodes: os=windows, anyOf: [linux]}]}":                                              "none of default/linux can select them",
		"{ifIneligible: skip, rules: [{nodes: 'pool=a,pool=b', resources: [a.io/gpu]}]}":                                  "no node can have such labels",
		"{ifIneligible: skip, rules: [{conditions: [Up=True]}, {conditions: [Up=False]}]}":                                "no node can open: the conditions Up=True, Up=False",
		"{ifIneligible: skip, rules: [{conditions: [Up!=True]}, {nodes: gpu, conditions: [Up=True]}]}":                    "none of them can open: the conditions",
		"{ifIneligible: skip, rules: [{nodes: a, conditions: [Up=True]}, {nodes: b, conditions: [Up!=True, Up!=False]}]}": "",
	} {
		settings := filepath.Join(t.TempDir(), config.SettingsKey)
		if err := os.WriteFile(settings, []byte("gate: "+gate), 0o600); err != nil {
			t.Fatal(err)
		}
		if out := mustRun(t, manifests, "validate", "-f", "-", "-f", settings); !strings.Contains(out, want) || strings.Contains(out, "Warning") != (want != "") {
			t.Errorf("%s: want %q, got:\n%s", gate, want, out)
		}
	}
}

func TestValidateWarnsOfChecksThatAreNeverAsked(t *testing.T) {
	const manifest = `{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: agent}, spec: {selector: {matchLabels: {app: agent}},
  template: {metadata: {labels: {app: agent}}, spec: {priorityClassName: high, containers: [{name: c, image: i}]}}}}`
	for override, warned := range map[string]bool{"canaryNodes: 0": true, "canaryNodes: 0, checks: []": false, "canaryNodes: 0, steps: [{nodes: 1}]": false} {
		settings := filepath.Join(t.TempDir(), config.SettingsKey)
		content := fmt.Sprintf("{rollout: {checks: [{name: c, http: {url: 'http://m'}}]}, daemonSets: {agent: {rollout: {%s}}}}", override)
		if err := os.WriteFile(settings, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if out := mustRun(t, manifest, "validate", "-f", "-", "-f", settings); strings.Contains(out, "its checks are never asked") != warned {
			t.Errorf("%s: want a warning: %t, got:\n%s", override, warned, out)
		}
	}
}

func TestTheManualsMixedFleetIsValid(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/gate.md")
	if err != nil {
		t.Fatal(err)
	}
	if settings := example(t, "mixed-fleet/config.yaml"); !strings.Contains(string(manual), settings) {
		t.Errorf("docs/gate.md does not show:\n%s", settings)
	}
	out := mustRun(t, "", "validate", "-f", examples+"/mixed-fleet")
	if want := "Valid: default/agent, default/agent-windows\n"; out != want {
		t.Errorf("validate said %q", out)
	}
}

func TestTheProductionPolicyIsValidAndInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/staging.md")
	if err != nil {
		t.Fatal(err)
	}
	if settings := example(t, "production/config.yaml"); !strings.Contains(string(manual), settings) {
		t.Errorf("docs/staging.md does not show:\n%s", settings)
	}
	out := mustRun(t, "", "validate", "-f", examples+"/agent.yaml", "-f", examples+"/csi.yaml", "-f", examples+"/production/config.yaml")
	if want := "Valid: default/agent, default/csi\n"; out != want {
		t.Errorf("validate said %q", out)
	}
}

func TestEveryReasonHasAdviceHereAndInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/monitoring.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, reason := range untaint.Reasons() {
		if reason.Advice() == "" || !strings.Contains(string(manual), "`"+string(reason)+"`") {
			t.Errorf("%s is not explained", reason)
		}
	}
}

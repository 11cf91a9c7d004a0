package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

func (e *env) setParameters(data map[string]string) {
	e.PutConfigMap(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: names.Parameters(names.Program)}, Data: data})
}

func (e *env) dropParameters() {
	e.Must(e.Client.CoreV1().ConfigMaps(tc.Namespace).Delete(e.Context, names.Parameters(names.Program), metav1.DeleteOptions{}))
}

func TestPolicyLetsOtherDaemonSetsThrough(t *testing.T) {
	e := beside(t)
	type tolerations = []corev1.Toleration
	admitted := func(given, want tolerations, edits ...tc.Edit) func() error {
		return func() error {
			ds := tc.DaemonSet("cni", "cni:1", append(edits, podSpec(func(spec *corev1.PodSpec) { spec.Tolerations = given }))...)
			ds, err := e.Client.AppsV1().DaemonSets(tc.Namespace).Create(e.Context, ds, metav1.CreateOptions{DryRun: dryRun})
			e.Must(err)
			return equal("tolerations", want, ds.Spec.Template.Spec.Tolerations)
		}
	}
	exists := func(key string) corev1.Toleration {
		return corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists}
	}
	gate, other := exists(tc.Gate.Key), exists("example.com/other")
	stays := e.preinstall(2, agent("1"))
	e.Install("policies/tolerate-gate.yaml")
	e.Must(admitted(nil, nil)())
	e.Configure("", csi("1"))
	e.run()
	e.Eventually(admitted(nil, tolerations{gate}))

	exact := corev1.Toleration{Key: tc.Gate.Key, Operator: corev1.TolerationOpEqual, Value: tc.Gate.Value}
	onlyEvictions := corev1.Toleration{Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute}
	e.Must(errors.Join(
		admitted(tolerations{other}, tolerations{other, gate})(),
		admitted(tolerations{gate, other}, tolerations{gate, other})(),
		admitted(tolerations{exact}, tolerations{exact})(),
		admitted(tolerations{exists("")}, tolerations{exists("")})(),
		admitted(tolerations{onlyEvictions}, tolerations{onlyEvictions, gate})(),
		admitted(nil, nil, func(ds *appsv1.DaemonSet) {
			ds.Annotations = map[string]string{"dsreadiness.io/tolerate-gate": "false"}
		})(),
	))

	// Ours are left alone from the write that adopts them to the one that releases them.
	e.roll("", agent("1"), csi("1"))
	e.Must(e.controller.Stop())
	e.cli("release")
	e.patchAgent("kubectl", `{"metadata":{"annotations":{"`+names.Released+`":null}}}`)
	e.Must(errors.Join(stays(), equal("the Agent's tolerations", nil, e.stored("agent").Spec.Template.Spec.Tolerations)))

	e.setParameters(map[string]string{"tolerationKeys": ", ,not a key,example.com/other, example.com/other,"})
	e.Eventually(admitted(nil, tolerations{other}))
	e.setParameters(map[string]string{"tolerationKeys": ""})
	e.Eventually(admitted(nil, nil))
	e.setParameters(map[string]string{"tolerationKeys": other.Key})
	e.Eventually(admitted(nil, tolerations{other}))
	e.dropParameters()
	e.Eventually(admitted(nil, nil))

	e.run()
	e.Eventually(admitted(nil, tolerations{gate}))
	e.Configure("gate: {taint: 'not a key:NoSchedule'}", agent("1"), csi("1"))
	e.event("InputRefused", "no valid taint key")
	e.Must(admitted(nil, tolerations{gate})())
}

func TestPolicyGatesNewNodes(t *testing.T) {
	e := beside(t)
	picked := tc.Labelled("dsreadiness.io/gate", "true")
	gates := func(want int, options ...tc.NodeOption) func() error {
		return func() error {
			node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "probe", Labels: map[string]string{}}}
			for _, option := range options {
				option(node)
			}
			node, err := e.Client.CoreV1().Nodes().Create(e.Context, node, metav1.CreateOptions{DryRun: dryRun})
			e.Must(err)
			return equal("gates", want, strings.Count(fmt.Sprint(node.Spec.Taints), tc.Gate.Key))
		}
	}
	e.Install("policies/gate-nodes.yaml")
	e.Must(gates(0, picked)())
	e.roll("", agent("1", toleratesDedicated))
	e.Eventually(gates(1, picked))
	e.Must(errors.Join(gates(0)(), gates(1, picked, tc.Gated)()))

	e.AddNode("node", picked, tc.Tainted(dedicated))
	e.event("GateOpened", "node: ")
	e.Must(equal("taints", []corev1.Taint{dedicated}, e.Node("node").Spec.Taints))

	// No node is gated that nobody would open.
	e.roll("gate: {dryRun: true}", agent("1", toleratesDedicated))
	e.Eventually(gates(0, picked))
	e.roll("", agent("1", toleratesDedicated))
	e.Eventually(gates(1, picked))
	e.cli("release")
	e.quiet()
	e.Eventually(gates(0, picked))
}

func TestNodeWritesAreConfined(t *testing.T) {
	e := beside(t)
	e.AddNode("node", tc.Gated, tc.Tainted(dedicated), func(n *corev1.Node) { n.Annotations = map[string]string{"other": "1"} })
	nodes := kubernetes.NewForConfigOrDie(e.ServiceAccount()).CoreV1().Nodes()
	try := func(body string) error {
		return tc.Err(nodes.Patch(e.Context, "node", types.JSONPatchType, []byte("["+body+"]"), metav1.PatchOptions{DryRun: dryRun}))
	}
	for _, body := range []string{
		`{"op":"remove","path":"/spec/taints/1"}`,
		`{"op":"remove","path":"/spec/taints"}`,
		`{"op":"add","path":"/spec/taints/-","value":{"key":"new","effect":"NoExecute"}}`,
		`{"op":"replace","path":"/spec/taints/0/effect","value":"NoExecute"}`,
		`{"op":"add","path":"/spec/unschedulable","value":true}`,
		`{"op":"add","path":"/spec/providerID","value":"x"}`,
		`{"op":"add","path":"/metadata/labels/new","value":"x"}`,
		`{"op":"add","path":"/metadata/finalizers","value":["example.com/x"]}`,
		`{"op":"add","path":"/metadata/annotations/other","value":"2"}`,
		`{"op":"remove","path":"/metadata/annotations/other"}`,
	} {
		e.Eventually(func() error { return contains(fmt.Sprint(body, try(body)), "the controller may") })
	}
	e.Must(errors.Join(try(`{"op":"remove","path":"/spec/taints/0"}`), try(`{"op":"add","path":"/metadata/annotations/dsreadiness.io~1note","value":"x"}`)))
}

func TestPermissionsEndWhereTheyShould(t *testing.T) {
	e := beside(t)
	reviews := kubernetes.NewForConfigOrDie(e.ServiceAccount()).AuthorizationV1().SelfSubjectAccessReviews()
	for _, denied := range []authorizationv1.ResourceAttributes{
		{Namespace: tc.Namespace, Resource: "secrets", Verb: "get"},
		{Namespace: tc.Namespace, Resource: "configmaps", Verb: "update", Name: names.Program},
		{Namespace: tc.Namespace, Resource: "configmaps", Verb: "get", Name: "other"},
		{Namespace: tc.Namespace, Group: "apps", Resource: "daemonsets", Verb: "delete"},
		{Namespace: "kube-system", Resource: "pods", Verb: "create"},
		{Resource: "pods", Verb: "list"},
		{Resource: "nodes", Verb: "delete"},
		{Resource: "nodes", Subresource: "status", Verb: "patch"},
	} {
		review, err := reviews.Create(e.Context, &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &denied}}, metav1.CreateOptions{})
		e.Must(errors.Join(err, tc.Want(!review.Status.Allowed, "the controller may %v", denied)))
	}
}

func TestDashboardAndAlertsUseMetricsThatExist(t *testing.T) {
	e := beside(t)
	e.run("--leader-elect=true")
	e.roll("", agent("1"))
	e.opens(e.AddNodes("node", 1, tc.Gated)...)
	// Some metrics exist only while a candidate soaks and is checked.
	monitor := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(monitor.Close)
	e.Configure(fmt.Sprintf("rollout: {canarySoak: 1h, checks: [{name: monitor, http: {url: %q}}]}", monitor.URL), agent("2"))
	read := func(name string) []byte {
		text, err := os.ReadFile(tc.Root(t, "deploy", "chart", "files", name))
		e.Must(err)
		return text
	}
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	e.Must(json.Unmarshal(read("dashboard.json"), &dashboard))
	queries := fmt.Sprint(dashboard, regexp.MustCompile(`expr: .*`).FindAllString(string(read("alerts.yaml")), -1))
	// A name with an underscore that is not called is a metric's.
	used := regexp.MustCompile(`(?:^|[^$\w])([a-z]+_\w+?)(?:_bucket)?[^\w(]`).FindAllStringSubmatch(queries, -1)
	e.Must(tc.Want(len(used) > 15, "found only the metrics %v", used))
	for _, name := range used {
		e.Eventually(func() error { return tc.Err(e.controller.Metric(name[1])) })
	}
	text, err := e.controller.Get("/metrics")
	e.Must(errors.Join(err, tc.Want(!strings.Contains(text, "node-1"), "a metric has a node's name")))
}

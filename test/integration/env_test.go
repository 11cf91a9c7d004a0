package integration

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

// env is one test's cluster and controller.
type env struct {
	*tc.Cluster
	controller *tc.Process
}

func start(t *testing.T, builtin bool) *env {
	t.Helper()
	t.Parallel()
	return &env{Cluster: tc.Start(t, tc.Options{Builtin: builtin})}
}

func beside(t *testing.T) *env { return start(t, true) }
func bare(t *testing.T) *env   { return start(t, false) }

// both runs a test beside the built-in controller and without it.
func both(t *testing.T, test func(*env)) {
	t.Parallel()
	t.Run("builtin", func(t *testing.T) { test(beside(t)) })
	t.Run("bare", func(t *testing.T) { test(bare(t)) })
}

func (e *env) run(flags ...string) {
	e.T.Helper()
	e.controller = e.Run(binary, append([]string{"-v=2"}, flags...)...).WaitReady()
}

// restart is kill -9, and a new process.
func (e *env) restart() {
	e.T.Helper()
	e.controller.Crash()
	e.run()
}

func agent(tag string, edits ...tc.Edit) *appsv1.DaemonSet {
	return tc.DaemonSet("agent", "agent:"+tag, edits...)
}
func csi(tag string, edits ...tc.Edit) *appsv1.DaemonSet {
	return tc.DaemonSet("csi", "csi:"+tag, edits...)
}

func podSpec(edit func(*corev1.PodSpec)) tc.Edit {
	return func(ds *appsv1.DaemonSet) { edit(&ds.Spec.Template.Spec) }
}

func selecting(key, value string) tc.Edit {
	return podSpec(func(spec *corev1.PodSpec) { spec.NodeSelector = map[string]string{key: value} })
}

var dedicated = corev1.Taint{Key: "example.com/dedicated", Value: "batch", Effect: corev1.TaintEffectNoSchedule}

var toleratesDedicated = podSpec(func(spec *corev1.PodSpec) {
	spec.Tolerations = append(spec.Tolerations, corev1.Toleration{Key: dedicated.Key, Operator: corev1.TolerationOpExists})
})

// roll writes the ConfigMap, starts the controller if need be, and waits for the rollout.
func (e *env) roll(settings string, daemonSets ...*appsv1.DaemonSet) {
	e.T.Helper()
	if e.Configure(settings, daemonSets...); e.controller == nil {
		e.run()
	}
	e.rolledOut()
}

func (e *env) rolledOut() {
	e.T.Helper()
	e.cli("rollout", "status", "--timeout", tc.Patience.String())
}

// try runs a subcommand, and returns its standard output and error together.
func (e *env) try(args ...string) (string, error) {
	output, err := e.Command(binary, args...).CombinedOutput()
	return string(output), err
}

// cli runs a subcommand that must succeed, and returns its standard output.
func (e *env) cli(args ...string) string {
	e.T.Helper()
	var stderr bytes.Buffer
	cmd := e.Command(binary, args...)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		e.T.Fatalf("%v: %v\n%s%s", args, err, output, &stderr)
	}
	return string(output)
}

// background is a subcommand that runs beside its test.
type background struct {
	ended  chan struct{}
	output string
	err    error
}

func (e *env) begin(args ...string) *background {
	b, cmd := &background{ended: make(chan struct{})}, e.Command(binary, args...)
	go func() {
		defer close(b.ended)
		output, err := cmd.CombinedOutput()
		b.output, b.err = string(output), tc.Want(err == nil, "%v: %v\n%s", args, err, output)
	}()
	return b
}

func (b *background) running() error {
	select {
	case <-b.ended:
		return errors.Join(fmt.Errorf("the command has ended: %s", b.output), b.err)
	default:
		return nil
	}
}

func (b *background) wait() (output string, err error) {
	<-b.ended
	return b.output, b.err
}

// timesOut runs `rollout status` until it gives up with a message. On a busy machine one try may not get to read anything.
func (e *env) timesOut(message string) {
	e.T.Helper()
	e.Eventually(func() error {
		output, err := e.try("rollout", "status", "--timeout", "1s")
		e.Must(tc.Want(err != nil, "rollout status succeeded: %s", output))
		return contains(output, message)
	})
}

// fails runs a subcommand that must fail with a message.
func (e *env) fails(message string, args ...string) {
	e.T.Helper()
	output, err := e.try(args...)
	e.Must(errors.Join(tc.Want(err != nil, "%v succeeded: %s", args, output), contains(output, message)))
}

func contains(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is not in:\n%s", part, text)
		}
	}
	return nil
}

func matches(text, pattern string) error {
	return tc.Want(regexp.MustCompile(pattern).MatchString(text), "nothing matches %q in:\n%s", pattern, text)
}

func equal[T any](what string, want, got T) error {
	diff := cmp.Diff(want, got, cmpopts.EquateEmpty())
	return tc.Want(diff == "", "%s (-want +got):\n%s", what, diff)
}

func (e *env) pods(app string) []corev1.Pod {
	e.T.Helper()
	list, err := e.Client.CoreV1().Pods("").List(e.Context, metav1.ListOptions{LabelSelector: "app=" + app})
	e.Must(err)
	// A delete that was cut short leaves such a pod to the pod collector, which does not run here.
	return slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool { return pod.DeletionTimestamp != nil && pod.Spec.NodeName == "" })
}

// podOn waits until a node has exactly one pod of the DaemonSet.
func (e *env) podOn(app, node string) *corev1.Pod {
	e.T.Helper()
	var found []corev1.Pod
	e.Eventually(func() error {
		found = slices.DeleteFunc(e.pods(app), func(pod corev1.Pod) bool { return tc.NodeOf(&pod) != node })
		return tc.Want(len(found) == 1, "%s has %d pods on %s", app, len(found), node)
	})
	return &found[0]
}

// census counts pods by image, with " unready" after those that do not serve.
type census map[string]int

func (e *env) has(app string, want census) func() error {
	return func() error {
		got, unready := census{}, ""
		for _, pod := range e.pods(app) {
			if tc.Serves(&pod) {
				got[tc.Image(&pod)]++
				continue
			}
			got[tc.Image(&pod)+" unready"]++
			unready += fmt.Sprintf("\n  %s on %s: %s, owners %v, gates %v, deleted %v",
				pod.Name, tc.NodeOf(&pod), pod.Status.Phase, pod.OwnerReferences, pod.Spec.SchedulingGates, pod.DeletionTimestamp)
		}
		return equal("pods of "+app+unready+"\n", want, got)
	}
}

// unrestarted returns a check that the DaemonSets' pods are those of now.
func (e *env) unrestarted(apps ...string) func() error {
	uids := func() (all []types.UID) {
		for _, app := range apps {
			for _, pod := range e.pods(app) {
				if pod.DeletionTimestamp == nil {
					all = append(all, pod.UID)
				}
			}
		}
		return all
	}
	before := uids()
	e.Must(tc.Want(len(before) > 0, "there are no pods to watch"))
	return func() error { return equal("pods", before, uids()) }
}

func (e *env) gated(want bool, nodes ...string) func() error {
	return func() error {
		for _, name := range nodes {
			if tc.IsGated(e.Node(name)) != want {
				return fmt.Errorf("node %s: gated is %t", name, !want)
			}
		}
		return nil
	}
}

func (e *env) opens(nodes ...string) {
	e.T.Helper()
	e.Eventually(e.gated(false, nodes...))
}

// held waits until the node is gated for a reason, by `explain` and by the metrics.
func (e *env) held(node, reason string, parts ...string) {
	e.T.Helper()
	e.Eventually(func() error {
		n, err := e.controller.Metric("dsreadiness_gated_nodes", reason)
		return errors.Join(err, tc.Want(n > 0, "no node is counted under %s", reason), contains(e.cli("explain", node), append(parts, "("+reason+")")...))
	})
	e.Must(e.gated(true, node)())
}

func (e *env) metric(want float64, name string, values ...string) func() error {
	return func() error {
		got, err := e.controller.Metric(name, values...)
		return errors.Join(err, equal(fmt.Sprint(name, values), want, got))
	}
}

func (e *env) stored(name string) *appsv1.DaemonSet {
	e.T.Helper()
	var ds *appsv1.DaemonSet
	e.Eventually(func() (err error) {
		ds, err = e.Client.AppsV1().DaemonSets(tc.Namespace).Get(e.Context, name, metav1.GetOptions{})
		return err
	})
	return ds
}

func (e *env) patchAgent(manager, mergePatch string) {
	e.T.Helper()
	e.Must(tc.Err(e.Client.AppsV1().DaemonSets(tc.Namespace).Patch(e.Context, "agent", types.StrategicMergePatchType, []byte(mergePatch), metav1.PatchOptions{FieldManager: manager})))
}

// condition waits for a condition of the Agent, given as "STATUS REASON: MESSAGE" or parts of that.
func (e *env) condition(kind appsv1.DaemonSetConditionType, parts ...string) {
	e.T.Helper()
	e.Eventually(func() error {
		c := daemon.Condition(e.stored("agent"), kind)
		return contains(fmt.Sprintf("%s %s: %s", c.Status, c.Reason, c.Message), parts...)
	})
}

// event waits for an event of ours, and returns how often its reason has been given.
func (e *env) event(reason string, parts ...string) (times int32) {
	e.T.Helper()
	e.Eventually(func() error {
		list, err := e.Client.CoreV1().Events("").List(e.Context, metav1.ListOptions{FieldSelector: "source=" + names.Program + ",reason=" + reason})
		e.Must(err)
		text := ""
		times = 0
		for _, event := range list.Items {
			text, times = text+event.InvolvedObject.Name+": "+event.Message+"\n", times+event.Count
		}
		return errors.Join(tc.Want(times > 0, "there is no event %s", reason), contains(text, parts...))
	})
	return times
}

// quiet checks that the controller comes to write nothing.
func (e *env) quiet() {
	e.T.Helper()
	var writes []string
	var since time.Time
	tc.Within(e.T, 20*time.Second, func() error {
		if now := e.Writes(names.Program); since.IsZero() || len(now) != len(writes) {
			writes, since = now, time.Now()
		}
		return tc.Want(time.Since(since) > 3*time.Second, "Quiet: the writes go on: %v", writes[max(0, len(writes)-8):])
	})
}

// scripted sets the fate of the pods that a function picks.
func (e *env) scripted(fate tc.Fate, picks func(*corev1.Pod) bool) {
	e.Kubelets.Script(func(pod *corev1.Pod, conduct *tc.Conduct) {
		if picks(pod) {
			conduct.Fate = fate
		}
	})
}

func image(name string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return tc.Image(pod) == name }
}
func on(node string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return pod.Spec.NodeName == node }
}

func (e *env) deletePod(pod *corev1.Pod) {
	e.T.Helper()
	e.Must(e.Client.CoreV1().Pods(pod.Namespace).Delete(e.Context, pod.Name, metav1.DeleteOptions{}))
}

var dryRun = []string{metav1.DryRunAll}

// deny has admission refuse the writes for which a CEL expression is true. It
// returns once a dry run of such a write is refused, with a function that lifts the policy.
func (e *env) deny(resource string, operation admissionv1.OperationType, expression string, probe func() error) (lift func()) {
	e.T.Helper()
	e.Apply("test", fmt.Appendf(nil, `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: deny}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: ["*"], apiVersions: [v1], operations: [%s], resources: [%s]}]
  validations: [{expression: %q, message: the test says no}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: deny}
spec: {policyName: deny, validationActions: [Deny]}
`, operation, resource, "!("+expression+")"))
	e.Eventually(func() error { return contains(fmt.Sprint(probe()), "the test says no") })
	return func() {
		e.Must(e.Client.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Delete(e.Context, "deny", metav1.DeleteOptions{}))
	}
}

// awaitNodePolicy returns once the installed policy is in force, which takes the apiserver a moment.
func (e *env) awaitNodePolicy() {
	e.T.Helper()
	e.AddNode("probe")
	nodes := kubernetes.NewForConfigOrDie(e.ServiceAccount()).CoreV1().Nodes()
	e.Eventually(func() error {
		_, err := nodes.Patch(e.Context, "probe", types.MergePatchType, []byte(`{"spec":{"unschedulable":true}}`), metav1.PatchOptions{DryRun: dryRun})
		return contains(fmt.Sprint(err), "the controller may change nothing")
	})
	e.Must(e.Client.CoreV1().Nodes().Delete(e.Context, "probe", metav1.DeleteOptions{}))
}

func barePod(name string, template corev1.PodTemplateSpec, node string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: template.Labels}, Spec: template.Spec}
	pod.Spec.NodeName = node
	return pod
}

func (e *env) createPod(pod *corev1.Pod) *corev1.Pod {
	e.T.Helper()
	created, err := e.Client.CoreV1().Pods(tc.Namespace).Create(e.Context, pod, metav1.CreateOptions{})
	e.Must(err)
	return created
}

func (e *env) denyAgentPods() (lift func()) {
	e.T.Helper()
	return e.deny("pods", admissionv1.Create, "object.metadata.labels.app == 'agent'", func() error {
		return tc.Err(e.Client.CoreV1().Pods(tc.Namespace).Create(e.Context, barePod("probe", agent("1").Spec.Template, ""), metav1.CreateOptions{DryRun: dryRun}))
	})
}

package integration

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

// rich has what a manifest may later lose.
func rich(spec *corev1.PodSpec) {
	spec.Containers[0].Env = []corev1.EnvVar{{Name: "DROPPED", Value: "1"}}
	spec.Containers = append(spec.Containers, corev1.Container{Name: "sidecar", Image: "sidecar:1"})
	spec.Tolerations = []corev1.Toleration{{Key: "example.com/dropped", Operator: corev1.TolerationOpExists}}
}

// preinstall runs DaemonSets as users do before they move in.
func (e *env) preinstall(nodes int, daemonSets ...*appsv1.DaemonSet) (unrestarted func() error) {
	e.T.Helper()
	e.AddNodes("node", nodes)
	var apps []string
	for _, ds := range daemonSets {
		e.Apply("kubectl", patch.JSON(ds))
		e.Eventually(e.has(ds.Name, census{ds.Spec.Template.Spec.Containers[0].Image: nodes}))
		apps = append(apps, ds.Name)
	}
	return e.unrestarted(apps...)
}

func TestAdoptionAndDroppedFields(t *testing.T) {
	e := beside(t)
	clientSide := func(ds *appsv1.DaemonSet) {
		ds.Annotations = map[string]string{corev1.LastAppliedConfigAnnotation: "{}"}
	}
	stays := e.preinstall(5, agent("1", podSpec(rich)), csi("1", clientSide))
	e.roll("", agent("1", podSpec(rich)), csi("1"))
	e.event("Adopted", "agent: ", "csi: ")
	e.quiet()
	e.Must(stays())
	ds := e.stored("csi")
	e.Must(errors.Join(
		equal("strategy", appsv1.OnDeleteDaemonSetStrategyType, ds.Spec.UpdateStrategy.Type),
		equal("owners", nil, ds.OwnerReferences),
		equal("last applied", "", ds.Annotations[corev1.LastAppliedConfigAnnotation]),
		contains(fmt.Sprint(ds.Annotations), "helm.sh/resource-policy:keep", "Prune=false", "prune:disabled")))

	e.roll("", agent("1"), csi("1"))
	for _, pod := range e.pods("agent") {
		e.Must(tc.Want(!strings.Contains(strings.ToLower(pod.Spec.String()), "dropped") && len(pod.Spec.Containers) == 1, "the pod still has %v", pod.Spec))
	}
}

func TestAdoptionWithANewTemplateStartsACanary(t *testing.T) {
	e := beside(t)
	e.preinstall(4, agent("1"))
	e.Configure("", agent("broken"))
	e.run()
	one := e.has("agent", census{"agent:1": 3, "agent:broken unready": 1})
	e.Eventually(one)
	e.Consistently(2*time.Second, one)
}

func TestFilesAsSaved(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 2)
		e.roll("", agent("1"), csi("1"))
		stays, clean := e.unrestarted("agent", "csi"), tc.Files("", agent("1"), csi("1"))
		live := e.stored("agent")
		live.TypeMeta, live.Spec.UpdateStrategy = agent("1").TypeMeta, agent("1").Spec.UpdateStrategy
		asGot, err := yaml.Marshal(live)
		e.Must(err)
		for _, files := range []map[string]string{
			{"all": "\ufeff" + strings.ReplaceAll("# two\n---\n"+clean["agent.yaml"]+"---\n---\n"+clean["csi.yaml"], "\n", "\r\n")},
			{"list.json": string(patch.JSON(patch.Object{"apiVersion": "v1", "kind": "List", "items": []*appsv1.DaemonSet{agent("1"), csi("1")}}))},
			{"got.yaml": string(asGot), "csi": clean["csi.yaml"] + "---\n{apiVersion: v1, kind: Service, metadata: {name: extra}}"},
		} {
			e.ConfigureFiles(files)
			e.rolledOut()
		}
		e.PutConfigMap(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: names.Program}, BinaryData: map[string][]byte{
			"a": []byte(clean["agent.yaml"]), "b": []byte(clean["csi.yaml"]),
		}})
		e.rolledOut()
		e.event("NotApplied", "Service extra")
		e.quiet()
		e.Must(stays())
	})
}

func TestMistakesLeaveTheLastGoodInputInForce(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 2)
		e.roll("", agent("1"), csi("1"))
		e.scripted(tc.NotReady, on("gated"))
		e.AddNode("gated", tc.Gated)
		e.held("gated", "PodNotReady")
		stays := e.unrestarted("agent", "csi")
		with := func(key, text string) map[string]string {
			files := tc.Files("", agent("2"), csi("1"))
			files[key] = text
			return files
		}
		for message, files := range map[string]map[string]string{
			"config.yaml, line 2: a tab":  with("config.yaml", "gate:\n\tdryRun: true"),
			"gate.dryrun":                 with("config.yaml", "gate: {dryrun: true}"),
			`"10 minutes" is no duration`: with("config.yaml", "gate: {readinessTimeout: 10 minutes}"),
			"is also in":                  with("again.yaml", tc.Files("", csi("1"))["csi.yaml"]),
			`Secret "keys"`:               with("secret.yaml", "{apiVersion: v1, kind: Secret, metadata: {name: keys}, stringData: {key: hunter2}}"),
			"cannot be changed":           tc.Files("", agent("2", reselected), csi("1")),
			"the apiserver refuses it":    tc.Files("", agent("2", tc.MaxUnavailable("0")), csi("1")),
			"gate.require":                tc.Files("", agent("2")),
			"holds no DaemonSet":          {},
		} {
			e.PutConfigMap(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: names.Program}, Data: files})
			e.fails(message, "rollout", "status")
			e.Eventually(e.metric(0, "dsreadiness_input_accepted"))
		}
		e.event("InputRefused", "a tab", "cannot be changed")
		e.Must(errors.Join(contains(e.controller.Log(), "a tab"), tc.Want(!strings.Contains(e.controller.Log(), "hunter2"), "the log has a Secret's value")))

		e.restart()
		e.Must(e.Client.CoreV1().ConfigMaps(tc.Namespace).Delete(e.Context, names.Program, metav1.DeleteOptions{}))
		e.restart()
		e.quiet()
		e.Must(errors.Join(stays(), e.gated(true, "gated")()))
		e.opens(e.AddNodes("new", 1, tc.Gated)...)

		e.Configure("", agent("1"), csi("1"))
		e.Eventually(e.metric(1, "dsreadiness_input_accepted"))
	})
}

func TestDriftIsReverted(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 2)
		e.roll("", agent("1"))
		stays := e.unrestarted("agent")
		e.patchAgent("kubectl-edit", `{"metadata":{"labels":{"team":"x"}},"spec":{"template":{"spec":{"containers":[{"name":"agent","image":"agent:edited"}]}}}}`)
		e.event("DriftReverted", "kubectl-edit")
		ds := e.stored("agent")
		e.Must(errors.Join(equal("image", "agent:1", ds.Spec.Template.Spec.Containers[0].Image), equal("another's label", "x", ds.Labels["team"])))
		e.quiet()
		e.Must(stays())

		e.patchAgent("kubectl-rollout", `{"spec":{"template":{"metadata":{"annotations":{"kubectl.kubernetes.io/restartedAt":"2026-01-01T00:00:00Z"}}}}}`)
		e.rolledOut()
		e.Eventually(func() error { return equal("pods created", 4, e.Promises.Tally("agent").Created) })
		// A new form of the same manifest does not undo the restart.
		e.roll("", agent("1", podSpec(func(spec *corev1.PodSpec) { spec.RestartPolicy = corev1.RestartPolicyAlways })))
		e.quiet()
		e.Must(equal("pods created", 4, e.Promises.Tally("agent").Created))
	})
}

func TestDeletedDaemonSetIsStoredAgain(t *testing.T) {
	both(t, func(e *env) {
		e.Promises.Excuse(e.AddNodes("node", 2)...)
		e.roll("", agent("1"))
		before := e.stored("agent")
		e.Must(e.Client.AppsV1().DaemonSets(tc.Namespace).Delete(e.Context, "agent", metav1.DeleteOptions{}))
		e.Eventually(func() error {
			ds, pod := e.stored("agent"), e.podOn("agent", "node-1")
			return errors.Join(tc.Want(ds.UID != before.UID && metav1.IsControlledBy(pod, ds), "the pod is of the old DaemonSet"), e.has("agent", census{"agent:1": 2})())
		})
		e.roll("", agent("2", tc.MaxSurge("1")))
	})
}

func TestLostStateRestartsNothing(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 2)
		e.roll("", agent("1"))
		e.roll("", agent("2"))
		stays := e.unrestarted("agent")
		lose := func() {
			e.Must(e.Client.CoreV1().ConfigMaps(tc.Namespace).Delete(e.Context, names.State(names.Program), metav1.DeleteOptions{}))
		}
		store := func(format string) {
			e.PutConfigMap(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: names.State(names.Program)}, Data: map[string]string{"format": format}})
		}
		for _, harm := range []func(){lose, func() { store("1") }} {
			harm()
			e.Eventually(func() error { return tc.Err(e.try("status")) })
			e.controller.Crash()
			harm()
			e.run()
			e.rolledOut()
		}
		e.quiet()
		e.Must(stays())

		e.controller.Crash()
		store("99")
		older := e.Run(binary)
		e.Eventually(func() error {
			return errors.Join(tc.Want(older.Exited(), "it runs"), contains(older.Log(), "later release"))
		})
	})
}

func TestDaemonSetThatLeavesIsReleased(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 3)
	e.roll("", agent("1"), csi("1", tc.MaxUnavailable("2")))
	e.roll("", agent("1"), csi("2", tc.MaxUnavailable("2")))
	stays := e.unrestarted("agent", "csi")
	e.roll("gate: {require: [agent]}", agent("1"))
	e.event("Released", "datadog/csi")
	e.Must(e.isReleased("csi", "2"))
	e.quiet()
	e.Must(stays())
}

func (e *env) isReleased(name, maxUnavailable string) error {
	ds := e.stored(name)
	return errors.Join(equal("strategy", tc.DaemonSet("", "", tc.MaxUnavailable(maxUnavailable)).Spec.UpdateStrategy.RollingUpdate, ds.Spec.UpdateStrategy.RollingUpdate),
		equal("label", "", ds.Labels[names.Managed]), equal("conditions", nil, ds.Status.Conditions))
}

func TestSeveralNamespacesAndAMissingPermission(t *testing.T) {
	e := beside(t)
	e.AddNamespace("storage")
	e.AddNode("node")
	elsewhere := csi("1", func(ds *appsv1.DaemonSet) { ds.Namespace = "storage" })
	e.Configure("", agent("1"), elsewhere)
	e.run()
	e.cli("rollout", "status", "agent")
	e.Must(equal("messages", 1, e.event("DaemonSetBlocked", "storage/csi", "no permission", "namespaces")))
	e.Must(errors.Join(contains(e.cli("status"), "Blocked"), equal("messages in the log", 1, strings.Count(e.controller.Log(), "no permission"))))

	install, err := os.ReadFile(tc.Root(e.T, "deploy", "install.yaml"))
	e.Must(err)
	for document := range strings.SplitSeq(string(install), "\n---\n") {
		if strings.Contains(document, ".daemons") {
			e.Apply("test", []byte(strings.Replace(document, `namespace: "datadog"`, `namespace: "storage"`, 1)))
		}
	}
	e.rolledOut()
	e.opens(e.AddNodes("gated", 1, tc.Gated)...)
}

func TestLeaderElectionAndCleanStop(t *testing.T) {
	e := beside(t)
	e.run("--leader-elect=true")
	e.roll("", agent("1"))
	first := e.controller
	e.run("--leader-elect=true", "--logging-format=json")
	e.Consistently(3*time.Second, e.metric(0, "dsreadiness_leader"))
	e.Must(errors.Join(tc.Err(e.controller.Get("/healthz")), first.Stop()))
	lease, err := e.Client.CoordinationV1().Leases(tc.Namespace).Get(e.Context, names.Program, metav1.GetOptions{})
	e.Must(err)
	e.Must(tc.Want(*lease.Spec.HolderIdentity == "" || *lease.Spec.LeaseTransitions > 0, "the Lease was not given up: %v", lease.Spec))

	e.opens(e.AddNodes("node", 1, tc.Gated)...)
	e.Must(errors.Join(e.metric(1, "dsreadiness_leader")(), contains(e.controller.Log(), `"msg":"Running"`)))
	e.Must(e.controller.Stop())
	e.Must(contains(e.cli("status"), "no controller holds the Lease"))
}

func TestPermissionsThatAreTakenAway(t *testing.T) {
	e := beside(t)
	const settings = "{gate: {schedulingTimeout: 3s, onTimeout: remove}, rollout: {progressDeadline: 3s}}"
	proxy := e.Proxy()
	e.AddNode("node")
	e.run(proxy.Flag())
	e.roll(settings, agent("1"))
	roles := e.Client.RbacV1().Roles(tc.Namespace)
	podVerbs := func(verbs ...string) {
		role, err := roles.Get(e.Context, names.Program+".datadog.daemons", metav1.GetOptions{})
		e.Must(err)
		role.Rules[0].Verbs = verbs
		e.Must(tc.Err(roles.Update(e.Context, role, metav1.UpdateOptions{})))
	}

	// That is no fault of the release's.
	podVerbs("get", "list", "watch")
	e.Configure(settings, agent("2"))
	e.event("DaemonSetBlocked", "no permission to write pods")
	e.condition(daemon.RolledOut, "Stalled")

	// And a node whose pods cannot be seen does not time out.
	podVerbs("get")
	e.Eventually(func() error {
		proxy.CutWatches()
		return contains(e.cli("status"), "no permission to list and watch pods")
	})
	e.AddNode("gated", tc.Gated)
	e.Consistently(8*time.Second, e.gated(true, "gated"))

	e.Configure("", agent("2"))
	e.Eventually(func() error {
		return tc.Want(!strings.Contains(e.cli("status"), "has not read"), "the input is not read")
	})
	podVerbs("get", "list", "watch", "create", "patch", "delete")
	e.rolledOut()
	e.opens("gated")
}

func TestNewSelectorAfterTheDaemonSetWasDeleted(t *testing.T) {
	e := bare(t)
	e.roll("", agent("1"))
	e.controller.Crash()
	e.Must(e.Client.AppsV1().DaemonSets(tc.Namespace).Delete(e.Context, "agent", metav1.DeleteOptions{}))
	e.Configure("", agent("2", reselected))
	e.run()
	e.rolledOut()
	e.Must(equal("selector", "x", e.stored("agent").Spec.Selector.MatchLabels["tier"]))
}

func TestWindowsHostProcessPodsSurge(t *testing.T) {
	e := beside(t)
	hostProcess := podSpec(func(spec *corev1.PodSpec) {
		spec.HostNetwork, spec.SecurityContext = true, &corev1.PodSecurityContext{WindowsOptions: &corev1.WindowsSecurityContextOptions{HostProcess: new(true)}}
	})
	e.AddNode("node")
	e.roll("", agent("1", hostProcess, tc.MaxSurge("1")))
	e.roll("", agent("2", hostProcess, tc.MaxSurge("1")))
	e.Eventually(e.has("agent", census{"agent:2": 1}))
}

func reselected(ds *appsv1.DaemonSet) {
	ds.Spec.Selector.MatchLabels["tier"], ds.Spec.Template.Labels["tier"] = "x", "x"
}

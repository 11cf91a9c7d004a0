package integration

import (
	"bufio"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

func (e *env) file(name string, content []byte) string {
	path := filepath.Join(e.T.TempDir(), name)
	e.Must(os.WriteFile(path, content, 0o600))
	return path
}

func TestMoveInAndOut(t *testing.T) {
	e := beside(t)
	stays := e.preinstall(3, agent("1", tc.MaxUnavailable("2")), csi("1", podSpec(rich)))
	e.fails("does not exist", "status")
	imported := e.cli("import")
	e.Must(contains(e.cli("plan", "-f", e.file("cm.yaml", []byte(imported))), "datadog/agent: adopt, 0 pods would restart", "datadog/csi: adopt, 0 pods"))
	e.Apply("kubectl", []byte(imported))
	e.run()
	e.rolledOut()
	// What we own is imported as its manifest, and not as we store it.
	e.Apply("kubectl", []byte(e.cli("import", "agent", "datadog/csi")))
	e.rolledOut()

	e.cli("release")
	e.quiet()
	e.Must(errors.Join(stays(), e.isReleased("agent", "2"), contains(e.cli("status"), "Released")))
	e.Must(tc.Want(tc.Err(e.controller.Metric("dsreadiness_rollout_phase")) != nil, "a released DaemonSet still has a phase"))
	e.restart()
	e.quiet()
	e.Must(e.isReleased("agent", "2"))

	e.patchAgent("kubectl", `{"metadata":{"annotations":{"`+names.Released+`":null}}}`)
	e.cli("rollout", "status", "agent")
	e.Must(errors.Join(stays(), equal("strategy", appsv1.OnDeleteDaemonSetStrategyType, e.stored("agent").Spec.UpdateStrategy.Type)))
}

func TestReleaseInMidRolloutWithTheControllerGone(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 3)
	e.roll("", agent("1", tc.MaxSurge("1")), csi("1"))
	stays := e.unrestarted("agent", "csi")
	e.Configure("rollout: {canaryNodes: 0}", agent("broken", tc.MaxSurge("1")), csi("1"))
	e.Eventually(e.has("agent", census{"agent:1": 3, "agent:broken unready": 1}))
	e.controller.Crash()
	e.Must(e.Client.CoreV1().ConfigMaps(tc.Namespace).DeleteCollection(e.Context, metav1.DeleteOptions{}, metav1.ListOptions{}))

	e.Must(contains(e.cli("release"), "datadog/agent: released, and left OnDelete since 3 of its pods are outdated", `{"type":"RollingUpdate",`, "datadog/csi: released, with its RollingUpdate"))
	e.Eventually(e.has("agent", census{"agent:1": 3}))
	e.Must(stays())

	e.Promises.Excuse("gated")
	e.AddNode("gated", tc.Gated)
	e.Must(errors.Join(contains(e.cli("release"), "still on 1 node"), e.gated(true, "gated")()))
	e.cli("release", "--open-gates")
	e.Must(e.gated(false, "gated")())
}

func TestPlanChangesNothing(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 4)
	e.AddNode("dedicated", tc.Tainted(dedicated))
	e.roll("", agent("1", toleratesDedicated), csi("1", toleratesDedicated))
	e.KillNode("node-1", longAgo())
	planOf := func(ds *appsv1.DaemonSet) []string {
		return []string{"plan", "-f", e.file("agent.json", patch.JSON(ds))}
	}

	e.Must(contains(e.cli(planOf(agent("2"))...),
		"datadog/agent: update, 3 pods would restart", "-  - image: agent:1", "+  - image: agent:2", "Skipped: 1 node: node-1", "Dropped: 1 node: dedicated",
		"datadog/csi: unchanged, 0 pods", "no priority class", "datadog/agent does not cover"))
	e.Must(contains(e.cli(planOf(agent("1", selecting("absent", "label")))...), "waits for `rollout promote`"))
	e.fails("the apiserver refuses it", planOf(agent("2", tc.MaxUnavailable("0")))...)
	for _, write := range e.Writes(cliAgent) {
		e.Must(contains(write, "dryRun=All"))
	}
}

func TestStatusAndExplain(t *testing.T) {
	e := beside(t)
	e.Apply("kubectl", patch.JSON(tc.DaemonSet("cni", "cni:1", podSpec(func(spec *corev1.PodSpec) {
		spec.Volumes = []corev1.Volume{{Name: "cni", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/etc/cni/net.d"}}}}
	}))))
	e.AddNode("open")
	e.roll("", agent("1"))
	watch := e.Command(binary, "status", "--watch")
	output, err := watch.StdoutPipe()
	e.Must(errors.Join(err, watch.Start()))
	lines := bufio.NewScanner(output)
	until := func(text string) {
		for !strings.Contains(lines.Text(), text) {
			e.Must(tc.Want(lines.Scan(), "the watch ended before it showed %q", text))
		}
	}
	until("Gated: 0 of 1 node")
	e.scripted(tc.CrashLoops, on("stuck"))
	e.AddNode("stuck", tc.Gated)
	until("PodCrashLooping")
	e.Must(errors.Join(watch.Process.Signal(os.Interrupt), watch.Wait()))

	e.held("stuck", "PodCrashLooping", "FAIL  the pod is not crash-looping", "kubectl logs", "DaemonSet datadog/cni")
	text := e.cli("status")
	e.Must(errors.Join(contains(text, "[##########----------] 1/2"), tc.Want(!strings.Contains(text, "\x1b"), "there is colour in a pipe")))
	var overview struct {
		Gated []struct{ Node, Phase, Reason string }
	}
	e.Must(json.Unmarshal([]byte(e.cli("status", "-o", "json")), &overview))
	e.Must(equal("gated", []struct{ Node, Phase, Reason string }{{"stuck", "CrashLooping", "PodCrashLooping"}}, overview.Gated))
	e.Must(errors.Join(contains(e.cli("explain", "open"), "is open"), contains(e.cli("explain", "stuck", "-o", "yaml"), "reason: PodCrashLooping")))
	e.Must(contains(e.cli("__complete", "explain", ""), "open\nstuck\n"))
	e.fails("not found", "explain", "absent")
}

func TestRolloutStatusIsNeverStale(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 2)
	e.roll("", agent("1"))
	e.controller.Crash()
	e.Configure("", agent("2"))
	e.fails("waiting for the controller", "rollout", "status", "--timeout=2s")
	e.run()
	e.Must(contains(e.cli("rollout", "status", "-o", "json"), `"done": true`))
	e.Must(e.has("agent", census{"agent:2": 2})())
	e.fails(`no DaemonSet "absent"`, "rollout", "status", "absent")
}

func TestPauseResumePromote(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 3)
		e.roll("", agent("1"))
		e.fails("anything to promote", "rollout", "promote")
		e.cli("rollout", "pause")
		e.Configure("rollout: {canarySoak: 1h}", agent("2"))
		e.condition(daemon.RolledOut, "False Paused")
		e.opens(e.AddNodes("new", 1, tc.Gated)...)
		e.quiet()
		e.Must(e.has("agent", census{"agent:1": 4})())

		e.cli("rollout", "resume")
		e.Eventually(e.has("agent", census{"agent:1": 3, "agent:2": 1}))
		e.cli("rollout", "promote", "agent")
		e.rolledOut()
		e.Must(errors.Join(e.has("agent", census{"agent:2": 4})(), contains(e.cli("rollout", "history", "-o", "yaml"), "by rollout promote")))
	})
}

package integration

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

// format1 is the last commit that stored format 1.
const format1 = "8f0d0db"

func TestUpgradeAndDowngrade(t *testing.T) {
	e := beside(t)
	released := tc.BuildCommit(t, format1)
	output := func(binary tc.Binary, args ...string) string {
		text, err := e.Command(binary, args...).CombinedOutput()
		e.Must(tc.Want(err == nil, "%v: %v: %s", args, err, text))
		return string(text)
	}
	const settings = "daemonSets: {csi: {rollout: {progressDeadline: 3s}}}"
	e.AddNodes("node", 6)
	e.controller = e.Run(released).WaitReady()
	e.Configure(settings, agent("1", tc.MaxSurge("2")), csi("1"))
	output(released, "rollout", "status")

	// The released controller rejects one release, and gets halfway through a surge of another.
	e.scripted(tc.NotReady, func(pod *corev1.Pod) bool { return image("agent:2")(pod) && !on("node-1")(pod) })
	e.Configure(settings, agent("2", tc.MaxSurge("2")), csi("broken"))
	e.Eventually(func() error { return contains(output(released, "status"), "RolledBack") })
	e.Eventually(e.has("agent", census{"agent:1": 5, "agent:2": 1, "agent:2 unready": 2}))
	e.Eventually(e.has("csi", census{"csi:1": 6}))
	e.Must(e.controller.Stop())
	// It rolled back with no experiment. The watcher holds that against it, unless the old pod was back within a second.
	for _, broken := range e.Promises.Take() {
		e.Must(contains(broken, "Fair: csi"))
	}
	history, stays, csiStays := output(released, "rollout", "history", "csi", "-o", "json"), e.unrestarted("agent", "csi"), e.unrestarted("csi")

	e.run()
	e.quiet()
	e.Must(stays())
	e.Kubelets.Script(nil)
	e.cli("rollout", "status", "agent")
	e.fails("failed on node node-1", "rollout", "status", "csi")
	state, err := e.Client.CoreV1().ConfigMaps(tc.Namespace).Get(e.Context, names.State(names.Program), metav1.GetOptions{})
	e.Must(errors.Join(err, csiStays(), equal("format", "2", state.Data["format"]),
		equal("history", history, e.cli("rollout", "history", "csi", "-o", "json")),
		contains(e.cli("rollout", "history", "agent"), "RolloutStarted", "Promoted", "RolloutComplete"),
		equal("Agent pods created", 12, e.Promises.Tally("agent").Created)))

	// The way down, as docs/install.md has it.
	e.roll("", agent("2", tc.MaxSurge("2")), csi("1"))
	e.Eventually(e.has("agent", census{"agent:2": 6}))
	stays = e.unrestarted("agent", "csi")
	e.Must(e.controller.Stop())
	refusing := e.Run(released)
	e.Eventually(func() error {
		return errors.Join(tc.Want(refusing.Exited(), "it runs"), contains(refusing.Log(), "later release"))
	})
	e.Must(e.Client.CoreV1().ConfigMaps(tc.Namespace).Delete(e.Context, state.Name, metav1.DeleteOptions{}))
	e.controller = e.Run(released).WaitReady()
	output(released, "rollout", "status")
	e.condition(daemon.RolledOut, "True")
	e.quiet()
	e.Must(stays())
}

package integration

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

const cliAgent = names.Program + "-cli"

// crashBeforeHandOver leaves one node with a Ready held pod of agent:2, and with a pod of agent:1 that the
// built-in controller made and that does not start. It returns the second one.
func (e *env) crashBeforeHandOver() *corev1.Pod {
	e.T.Helper()
	e.AddNodes("node", 1)
	e.roll("", agent("1", tc.MaxSurge("1")))
	e.Kubelets.Script(func(pod *corev1.Pod, conduct *tc.Conduct) {
		if pod.Annotations[names.Origin] == "" {
			conduct.Start = time.Hour
		}
	})
	first := e.podOn("agent", "node-1")
	e.DelayPodRequests(names.Program, http.MethodPatch, time.Minute)
	e.Configure("rollout: {canarySoak: 1h}", agent("2", tc.MaxSurge("1")))
	var starting corev1.Pod
	e.Eventually(func() error {
		pods := e.pods("agent")
		i := slices.IndexFunc(pods, func(pod corev1.Pod) bool { return pod.UID != first.UID && tc.Image(&pod) == "agent:1" })
		if i >= 0 {
			starting = pods[i]
		}
		return tc.Want(i >= 0, "the built-in controller has made no pod")
	})
	e.controller.Crash()
	e.Must(e.Client.CoreV1().ConfigMaps(tc.Namespace).DeleteCollection(e.Context, metav1.DeleteOptions{}, metav1.ListOptions{}))
	return &starting
}

// releaseDuring runs `release`, and holds up its first request about a pod with an HTTP method until a change is made.
func (e *env) releaseDuring(method string, change func()) string {
	e.T.Helper()
	e.DelayPodRequests(cliAgent, method, time.Hour)
	release := e.begin("release")
	e.Eventually(func() error {
		e.Must(release.running())
		return e.sentPodRequest(cliAgent, method)
	})
	change()
	e.DelayPodRequests(cliAgent, method, 0)
	output, err := release.wait()
	e.Must(err)
	return output
}

func (e *env) sentPodRequest(agent, method string) error {
	sent := func(write string) bool { return strings.HasPrefix(write, method) && strings.Contains(write, "/pods") }
	return tc.Want(slices.ContainsFunc(e.Writes(agent), sent), "%s has sent no %s for a pod", agent, method)
}

func (e *env) annotatePod(pod *corev1.Pod, options metav1.PatchOptions) error {
	body := []byte(`{"metadata":{"annotations":{"example.com/seen":"true"}}}`)
	return tc.Err(e.Client.CoreV1().Pods(pod.Namespace).Patch(e.Context, pod.Name, types.MergePatchType, body, options))
}

// The pod that is not Ready changes after `release` has read it, as a pod that is starting often does.
func TestReleaseKeepsTheOnlyReadyPod(t *testing.T) {
	e := beside(t)
	starting := e.crashBeforeHandOver()
	e.releaseDuring(http.MethodDelete, func() { e.Must(e.annotatePod(starting, metav1.PatchOptions{})) })
	e.Eventually(e.has("agent", census{"agent:2": 1}))
	e.Must(equal("most nodes with no pod", 0, e.Promises.Tally("agent").MostDown))
}

func TestReleaseKeepsAPodThatTurnsReadyMeanwhile(t *testing.T) {
	e := beside(t)
	starting := e.crashBeforeHandOver()
	output := e.releaseDuring(http.MethodDelete, func() {
		e.Kubelets.Script(nil)
		e.Eventually(e.has("agent", census{"agent:1": 1, "agent:2": 1}))
	})
	e.Must(contains(output, "released, with its RollingUpdate strategy"))
	e.Eventually(e.has("agent", census{"agent:1": 1}))
	e.Must(equal("the pod that stays", starting.UID, e.podOn("agent", "node-1").UID))
	e.Must(equal("most nodes with no pod", 0, e.Promises.Tally("agent").MostDown))
}

func TestReleaseGoesOnIfAPodVanishes(t *testing.T) {
	e := beside(t)
	starting := e.crashBeforeHandOver()
	e.releaseDuring(http.MethodPatch, func() {
		// It is the test that takes the node's only Ready pod.
		e.Promises.Excuse("node-1")
		for _, pod := range e.pods("agent") {
			if pod.UID != starting.UID {
				e.Must(e.Client.CoreV1().Pods(pod.Namespace).Delete(e.Context, pod.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}))
			}
		}
	})
	e.Must(equal("the pod that stays", starting.UID, e.podOn("agent", "node-1").UID))
}

func TestReleaseSaysWhyItCannotFinish(t *testing.T) {
	e := beside(t)
	starting := e.crashBeforeHandOver()
	lift := e.deny("pods", admissionv1.Update, "true", func() error { return e.annotatePod(starting, metav1.PatchOptions{DryRun: dryRun}) })
	output, err := e.try("release")
	_, failure, _ := strings.Cut(output, "error: ")
	e.Must(errors.Join(tc.Want(err != nil, "release succeeded: %s", output), contains(failure, "node-1", "the test says no")))
	e.Must(e.has("agent", census{"agent:1 unready": 1, "agent:2": 1})())

	lift()
	e.Eventually(func() error { return e.annotatePod(starting, metav1.PatchOptions{DryRun: dryRun}) })
	e.cli("release")
	e.Eventually(e.has("agent", census{"agent:2": 1}))
}

// crashInMidSurge leaves each node with its pod of agent:1, and a held one of agent:2 that is never available.
func (e *env) crashInMidSurge(nodes int, want census) {
	e.T.Helper()
	e.AddNodes("node", nodes)
	e.roll("", agent("1", tc.MaxSurge("100%")))
	e.Configure("rollout: {canaryNodes: 0}", agent("2", tc.MaxSurge("100%"), neverAvailable))
	e.Eventually(e.has("agent", want))
	e.controller.Crash()
}

func TestReleaseKeepsAHeldPodThatTurnsReadyMeanwhile(t *testing.T) {
	e := beside(t)
	e.scripted(tc.NotReady, image("agent:2"))
	e.crashInMidSurge(1, census{"agent:1": 1, "agent:2 unready": 1})
	e.Promises.Excuse("node-1")
	e.scripted(tc.NotReady, on("node-1"))
	e.Eventually(e.has("agent", census{"agent:1 unready": 1, "agent:2 unready": 1}))
	e.releaseDuring(http.MethodDelete, func() {
		e.scripted(tc.NotReady, image("agent:1"))
		e.Eventually(e.has("agent", census{"agent:1 unready": 1, "agent:2": 1}))
	})
	e.Eventually(e.has("agent", census{"agent:2": 1}))
}

func TestReleaseKeepsAHeldPodIfTheOtherFailsMeanwhile(t *testing.T) {
	e := beside(t)
	e.crashInMidSurge(2, census{"agent:1": 2, "agent:2": 2})
	// The command is held up at node-1.
	e.releaseDuring(http.MethodDelete, func() {
		e.scripted(tc.NotReady, func(pod *corev1.Pod) bool { return on("node-2")(pod) && image("agent:1")(pod) })
		e.Eventually(e.has("agent", census{"agent:1": 1, "agent:1 unready": 1, "agent:2": 2}))
	})
	e.Eventually(e.has("agent", census{"agent:1": 1, "agent:2": 1}))
	e.Must(e.serves("agent:2", "node-2")())
}

// A pod that the controller created after the command had looked would wait behind our scheduling gate for good.
func TestReleaseWaitsForASlowWriteOfTheController(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 1)
	e.run("--leader-elect=true")
	e.roll("", agent("1"))
	e.DelayPodRequests(names.Program, http.MethodPost, time.Hour)
	e.Configure("", agent("2"))
	e.Eventually(func() error { return e.sentPodRequest(names.Program, http.MethodPost) })
	release := e.begin("release")
	e.Eventually(func() error {
		return tc.Want(e.stored("agent").Annotations[names.Released] != "", "the DaemonSet is not marked")
	})
	e.Consistently(8*time.Second, release.running)
	e.DelayPodRequests(names.Program, http.MethodPost, 0)
	output, err := release.wait()
	e.Must(errors.Join(err, contains(output, "Waiting for the controller")))
	e.Eventually(e.has("agent", census{"agent:1": 1}))
}

// The controller stores a deleted DaemonSet again while the command runs, and must not then take it back.
func TestReleaseOfADaemonSetThatIsStoredAgainMeanwhile(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 1)
	proxy := e.Proxy()
	e.run("--leader-elect=true", proxy.Flag())
	e.roll("", agent("1"), csi("1"))
	proxy.Intercept(func(r *http.Request) tc.Fault {
		if r.Method == http.MethodPost && strings.HasSuffix(r.URL.Path, "/daemonsets") {
			return tc.Delay
		}
		return tc.NoFault
	})
	e.Must(e.Client.AppsV1().DaemonSets(tc.Namespace).Delete(e.Context, "csi", metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationOrphan)}))
	e.Eventually(func() error {
		ds, err := e.Client.AppsV1().DaemonSets(tc.Namespace).Get(e.Context, "csi", metav1.GetOptions{})
		return tc.Want(err != nil || ds.DeletionTimestamp == nil, "the DaemonSet is still being deleted")
	})
	e.Must(contains(e.cli("release"), "datadog/csi: released"))
	e.quiet()
	e.Must(equal("the owner", "", e.stored("csi").Annotations[names.Owner]))
}

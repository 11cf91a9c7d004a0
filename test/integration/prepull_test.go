package integration

import (
	"errors"
	"fmt"
	"net/http"
	"sync"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

const prePull = "rollout: {prePull: true}"

func (e *env) prePullPods(want int) func() error {
	return func() error {
		list, err := e.Client.CoreV1().Pods(tc.Namespace).List(e.Context, metav1.ListOptions{LabelSelector: names.PrePull})
		return errors.Join(err, equal("pre-pull pods", want, len(list.Items)))
	}
}

func withInit(image, cpu string) tc.Edit {
	return podSpec(func(spec *corev1.PodSpec) {
		spec.InitContainers = []corev1.Container{{Name: "init", Image: image}}
		spec.ImagePullSecrets = []corev1.LocalObjectReference{{Name: "registry"}}
		spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = resource.MustParse(cpu)
	})
}

func TestAPrePullPodIsSmallAndComesFirst(t *testing.T) {
	both(t, func(e *env) {
		e.AddNodes("node", 2, tc.Tainted(dedicated))
		e.roll(prePull, agent("1", toleratesDedicated, tc.Critical))
		var mu sync.Mutex
		var first *corev1.Pod
		e.OnPod(func(pod *corev1.Pod) {
			mu.Lock()
			defer mu.Unlock()
			if first == nil && pod.Spec.Containers[len(pod.Spec.Containers)-1].Image == "agent:2" {
				first = pod
			}
		})
		e.roll(prePull, agent("2", toleratesDedicated, tc.Critical, withInit("init:2", "250m")))
		e.Eventually(e.prePullPods(0))
		mu.Lock()
		defer mu.Unlock()
		spec := &first.Spec
		e.Must(equal("the first pod with the new image", "true  init:2 150m 0 system-node-critical [{registry}]", fmt.Sprint(tc.IsPrePull(first), " ", first.Labels["app"], " ",
			spec.Containers[0].Image, " ", spec.Containers[0].Resources.Requests.Cpu(), " ", spec.Containers[1].Resources.Requests.Cpu(), " ", spec.PriorityClassName, " ", spec.ImagePullSecrets)))

		// Pod Security's strictest level admits it.
		e.AddNamespace("strict")
		e.Must(tc.Err(e.Client.CoreV1().Namespaces().Patch(e.Context, "strict", types.MergePatchType,
			[]byte(`{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"restricted"}}}`), metav1.PatchOptions{})))
		admit := func(spec corev1.PodSpec) error {
			return tc.Err(e.Client.CoreV1().Pods("strict").Create(e.Context, barePod("probe", corev1.PodTemplateSpec{Spec: spec}, ""), metav1.CreateOptions{DryRun: dryRun}))
		}
		e.Eventually(func() error {
			return contains(fmt.Sprint(admit(agent("1").Spec.Template.Spec)), "violates PodSecurity")
		})
		e.Must(admit(*spec))
	})
}

func TestAMistypedTagCostsNoPod(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 3)
	e.roll(prePull, agent("1"))
	stays := e.unrestarted("agent")
	e.Promises.Faulty("agent:2")
	e.Configure(prePull, agent("2", withInit("init:missing", "100m")))
	e.condition(daemon.RolledOut, "Canary", "PullingImages", "init:missing: not found")
	e.restart()
	e.Configure("rollout: {prePull: true, progressDeadline: 8s}", agent("2", withInit("init:missing", "100m")))
	e.condition(daemon.RolloutFailed, "True RolledBack", "its image cannot be pulled")
	e.Eventually(e.prePullPods(0))
	e.Must(stays())
}

func TestPrePullFindsAFullNodeBeforeItsPodIsTouched(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 3)
	e.roll(prePull, agent("1"))
	workload := agent("workload").Spec.Template
	workload.Labels = nil
	room := e.Node("node-2").Status.Allocatable[corev1.ResourceCPU]
	room.Sub(resource.MustParse("200m"))
	workload.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = room
	full := e.createPod(barePod("workload", workload, "node-2"))
	before := e.podOn("agent", "node-2").UID
	e.roll(prePull, agent("2", withInit("init:2", "300m")))
	e.condition(daemon.NodesSkipped, "True NoRoom", "node-2", "Insufficient cpu")
	e.Must(equal("the pod of the full node", before, e.podOn("agent", "node-2").UID))
	e.deletePod(full)
	e.Eventually(e.has("agent", census{"agent:2": 3}))
}

func TestARolloutGoesOnWherePrePullPodsAreRefused(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 2)
	e.roll(prePull, agent("1"))
	e.deny("pods", admissionv1.Create, "!('app' in object.metadata.?labels.orValue({}))", func() error {
		return tc.Err(e.Client.CoreV1().Pods(tc.Namespace).Create(e.Context, barePod("probe", corev1.PodTemplateSpec{Spec: agent("1").Spec.Template.Spec}, ""), metav1.CreateOptions{DryRun: dryRun}))
	})
	e.roll(prePull, agent("2"))
	e.event("PrePullFailed", "the test says no")
}

func TestHandingBackLeavesNoPrePullPod(t *testing.T) {
	e := beside(t)
	e.AddNodes("node", 2)
	e.roll("", agent("1"))
	e.Configure(prePull, agent("missing"))
	e.Eventually(e.prePullPods(1))
	e.cli("release")
	// The garbage collector would remove the pod too, but a cluster may have none.
	e.Must(e.sentPodRequest(cliAgent, http.MethodDelete))
	e.Eventually(e.prePullPods(0))
}

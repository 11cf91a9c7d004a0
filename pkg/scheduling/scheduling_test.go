package scheduling_test

import (
	"math/rand/v2"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	upstream "k8s.io/kubernetes/pkg/controller/daemon"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func some[T any](r *rand.Rand, most int, one func() T) (all []T) {
	for range r.IntN(most + 1) {
		all = append(all, one())
	}
	return all
}

func randomCase(r *rand.Rand) (*corev1.PodSpec, *corev1.Node) {
	key := func() string {
		return pick(r, "a", "b", corev1.TaintNodeNotReady, corev1.TaintNodeUnschedulable, corev1.TaintNodeNetworkUnavailable, corev1.TaintNodeDiskPressure)
	}
	effect := func() corev1.TaintEffect {
		return pick(r, corev1.TaintEffectNoSchedule, corev1.TaintEffectNoExecute, corev1.TaintEffectPreferNoSchedule)
	}
	value := func() string { return pick(r, "", "1", "2") }
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: pick(r, "n", "m"), Labels: map[string]string{pick(r, "a", "b"): value()}}}
	node.Spec.Taints = some(r, 3, func() corev1.Taint { return corev1.Taint{Key: key(), Value: value(), Effect: effect()} })
	spec := &corev1.PodSpec{
		NodeName: pick(r, "", "", "", "", "n"), HostNetwork: pick(r, true, false), NodeSelector: pick(r, nil, nil, nil, map[string]string{"a": value()}),
		Tolerations: some(r, 3, func() corev1.Toleration {
			t := corev1.Toleration{Key: key(), Operator: pick(r, "", corev1.TolerationOpEqual), Value: value(), Effect: pick(r, "", effect())}
			if r.IntN(2) == 0 {
				t.Key, t.Operator, t.Value = pick(r, t.Key, t.Key, ""), corev1.TolerationOpExists, ""
			}
			return t
		}),
	}
	if r.IntN(3) == 0 {
		spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
			NodeSelectorTerms: some(r, 2, func() corev1.NodeSelectorTerm {
				return corev1.NodeSelectorTerm{
					MatchExpressions: some(r, 2, func() corev1.NodeSelectorRequirement {
						return corev1.NodeSelectorRequirement{
							Key: pick(r, "a", "b"), Values: some(r, 1, value),
							Operator: pick(r, corev1.NodeSelectorOpIn, corev1.NodeSelectorOpNotIn, corev1.NodeSelectorOpExists, corev1.NodeSelectorOpDoesNotExist, corev1.NodeSelectorOpGt),
						}
					}),
					MatchFields: some(r, 1, func() corev1.NodeSelectorRequirement {
						return corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{"n"}}
					}),
				}
			}),
		}}}
	}
	return spec, node
}

func TestCheckAgreesWithUpstream(t *testing.T) {
	r, reasons := rand.New(rand.NewPCG(1, 2)), map[scheduling.Reason]int{}
	for i := range 30_000 {
		spec, node := randomCase(r)
		fit := scheduling.For(spec).Check(node)
		start, stay := upstream.NodeShouldRunDaemonPod(klog.Logger{}, node, &appsv1.DaemonSet{Spec: appsv1.DaemonSetSpec{Template: corev1.PodTemplateSpec{Spec: *spec}}})
		if fit.Start != start || fit.Stay != stay || start != (fit.Reason == scheduling.Fits) {
			t.Fatalf("case %d: we say %+v, and upstream start %t, stay %t, of\n%v\non\n%v", i, fit, start, stay, spec, node)
		}
		reasons[fit.Reason]++
	}
	if len(reasons) != 5 {
		t.Errorf("the cases cover only %v", reasons)
	}
}

func TestBindsDirectly(t *testing.T) {
	const critical = "system-node-critical"
	port := []corev1.Container{{Ports: []corev1.ContainerPort{{ContainerPort: 80}}}}
	claim := []corev1.Volume{{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{}}}}
	for name, c := range map[string]struct {
		spec corev1.PodSpec
		want bool
	}{
		"ordinary":             {corev1.PodSpec{PriorityClassName: "high"}, false},
		"node-critical":        {corev1.PodSpec{PriorityClassName: critical, Containers: port}, true},
		"cluster-critical":     {corev1.PodSpec{PriorityClassName: "system-cluster-critical"}, true},
		"a port of the host's": {corev1.PodSpec{PriorityClassName: critical, Containers: port, HostNetwork: true}, false},
		"a claim":              {corev1.PodSpec{PriorityClassName: critical, Volumes: claim}, false},
		"a scheduling gate":    {corev1.PodSpec{PriorityClassName: critical, SchedulingGates: []corev1.PodSchedulingGate{{Name: "x"}}}, false},
	} {
		if got := scheduling.BindsDirectly(&corev1.PodTemplateSpec{Spec: c.spec}); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

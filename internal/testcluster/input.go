package testcluster

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"os"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/intstr"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/yaml"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// appLabel, on a pod, is the name of its DaemonSet.
const appLabel = "app"

// Edit changes a DaemonSet.
type Edit func(*appsv1.DaemonSet)

// DaemonSet returns a small manifest, which rolls one node at a time without surge.
func DaemonSet(name, image string, edits ...Edit) *appsv1.DaemonSet {
	ds := &appsv1.DaemonSet{
		TypeMeta:   metav1.TypeMeta{APIVersion: "apps/v1", Kind: "DaemonSet"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: Namespace},
		Spec: appsv1.DaemonSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: map[string]string{appLabel: name}},
			Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{appLabel: name}},
				Spec: corev1.PodSpec{Containers: []corev1.Container{{
					Name: name, Image: image,
					Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m")}},
				}}},
			},
		},
	}
	for _, edit := range edits {
		edit(ds)
	}
	return ds
}

func rolling(surge, unavailable string) Edit {
	return func(ds *appsv1.DaemonSet) {
		ds.Spec.UpdateStrategy.RollingUpdate = &appsv1.RollingUpdateDaemonSet{MaxSurge: new(intstr.Parse(surge)), MaxUnavailable: new(intstr.Parse(unavailable))}
	}
}

// MaxSurge rolls by surge.
func MaxSurge(amount string) Edit { return rolling(amount, "0") }

// MaxUnavailable rolls without surge.
func MaxUnavailable(amount string) Edit { return rolling("0", amount) }

// Critical gives the pod the highest priority.
func Critical(ds *appsv1.DaemonSet) { ds.Spec.Template.Spec.PriorityClassName = "system-node-critical" }

// ToleratesGate lets the pod start on a node with the default gate.
func ToleratesGate(ds *appsv1.DaemonSet) {
	spec := &ds.Spec.Template.Spec
	spec.Tolerations = append(spec.Tolerations, corev1.Toleration{Key: Gate.Key, Value: Gate.Value})
}

// Files returns the keys of a ConfigMap with these settings and manifests.
func Files(settings string, daemonSets ...*appsv1.DaemonSet) map[string]string {
	files := map[string]string{config.SettingsKey: settings}
	for _, ds := range daemonSets {
		text, err := yaml.Marshal(ds)
		if err != nil {
			panic(err)
		}
		files[ds.Name+".yaml"] = string(text)
	}
	return files
}

// Configure writes the ConfigMap, and has the watcher hold the cluster to it.
func (c *Cluster) Configure(settings string, daemonSets ...*appsv1.DaemonSet) {
	c.T.Helper()
	c.ConfigureFiles(Files(settings, daemonSets...))
}

// ConfigureFiles is Configure for text, which may be invalid.
func (c *Cluster) ConfigureFiles(files map[string]string) {
	c.T.Helper()
	cm := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: names.Program, Namespace: Namespace}, Data: files}
	if in, err := config.Parse(cm); err == nil {
		c.Promises.Expect(in)
	}
	c.PutConfigMap(cm)
}

// PutConfigMap creates or replaces a ConfigMap.
func (c *Cluster) PutConfigMap(cm *corev1.ConfigMap) {
	c.T.Helper()
	client := c.Client.CoreV1().ConfigMaps(Namespace)
	err := Err(client.Update(c.Context, cm, metav1.UpdateOptions{}))
	if apierrors.IsNotFound(err) {
		err = Err(client.Create(c.Context, cm, metav1.CreateOptions{}))
	}
	c.Must(err)
}

// Install applies a file under deploy/.
func (c *Cluster) Install(file string) {
	c.T.Helper()
	text, err := os.ReadFile(Root(c.T, "deploy", file))
	c.Must(err)
	c.Apply("installer", text)
}

// AddForeign creates another team's DaemonSet in a namespace that exists.
func (c *Cluster) AddForeign(namespace string, ds *appsv1.DaemonSet) {
	c.T.Helper()
	ds.Namespace = namespace
	c.Must(Err(c.Client.AppsV1().DaemonSets(namespace).Create(c.Context, ds, metav1.CreateOptions{})))
}

// GrantRead gives the controller the Role that the chart's readNamespaces gives it.
func (c *Cluster) GrantRead(namespace string) {
	c.T.Helper()
	text, err := os.ReadFile(Root(c.T, "deploy", "read-kube-system.yaml"))
	c.Must(err)
	c.Apply("installer", bytes.ReplaceAll(text, []byte("kube-system"), []byte(namespace)))
}

// Apply applies manifests on the server's side.
func (c *Cluster) Apply(manager string, manifests []byte) {
	c.T.Helper()
	client, documents := dynamic.NewForConfigOrDie(c.Admin()), utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(manifests)))
	for {
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			return
		}
		var object unstructured.Unstructured
		if c.Must(errors.Join(err, yaml.Unmarshal(document, &object.Object))); len(object.Object) > 0 {
			resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
			c.Must(Err(client.Resource(resource).Namespace(object.GetNamespace()).Apply(c.Context, object.GetName(), &object, metav1.ApplyOptions{FieldManager: manager, Force: true})))
		}
	}
}

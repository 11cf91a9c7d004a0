package simulation

// The client implements just the requests that the controller makes. Any other panics.

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	typedapps "k8s.io/client-go/kubernetes/typed/apps/v1"
	typedcore "k8s.io/client-go/kubernetes/typed/core/v1"
	typedstorage "k8s.io/client-go/kubernetes/typed/storage/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
)

type (
	client struct {
		kubernetes.Interface
		w *world
	}
	coreClient struct {
		typedcore.CoreV1Interface
		w *world
	}
	appsClient struct {
		typedapps.AppsV1Interface
		w *world
	}
	storageClient struct {
		typedstorage.StorageV1Interface
		w *world
	}
	nodeClient struct {
		typedcore.NodeInterface
		w *world
	}
	csiNodeClient struct {
		typedstorage.CSINodeInterface
		w *world
	}
	podClient struct {
		typedcore.PodInterface
		w *world
	}
	holderClient struct {
		typedcore.PodTemplateInterface
		w *world
	}
	stateClient struct {
		typedcore.ConfigMapInterface
		w *world
	}
	daemonSetClient struct {
		typedapps.DaemonSetInterface
		w *world
	}
	revisionClient struct {
		typedapps.ControllerRevisionInterface
		w *world
	}
)

func (c client) CoreV1() typedcore.CoreV1Interface          { return coreClient{w: c.w} }
func (c client) AppsV1() typedapps.AppsV1Interface          { return appsClient{w: c.w} }
func (c client) StorageV1() typedstorage.StorageV1Interface { return storageClient{w: c.w} }

func (c coreClient) Nodes() typedcore.NodeInterface                     { return nodeClient{w: c.w} }
func (c coreClient) PodTemplates(string) typedcore.PodTemplateInterface { return holderClient{w: c.w} }
func (c storageClient) CSINodes() typedstorage.CSINodeInterface         { return csiNodeClient{w: c.w} }
func (c appsClient) ControllerRevisions(string) typedapps.ControllerRevisionInterface {
	return revisionClient{w: c.w}
}

func (c coreClient) Pods(in string) typedcore.PodInterface {
	if in == pluginKey.Namespace {
		return foreignPodClient{w: c.w}
	}
	return podClient{w: c.w}
}

func (c appsClient) DaemonSets(in string) typedapps.DaemonSetInterface {
	if in == pluginKey.Namespace {
		return foreignDaemonSetClient{w: c.w}
	}
	return daemonSetClient{w: c.w}
}

func (c nodeClient) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return c.w.api.nodes.watch()
}

func (c csiNodeClient) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return c.w.api.csiNodes.watch()
}

func (c podClient) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return c.w.api.pods.watch()
}

func (c holderClient) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return c.w.api.holders.watch()
}

func (c daemonSetClient) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return c.w.api.daemonSets.watch()
}

func (c revisionClient) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return c.w.api.revisions.watch()
}

var errDenied = apierrors.NewBadRequest(`admission webhook "policy" denied the request`)

// decode fails on a field that the model would ignore.
func decode[T any](data []byte, into *T) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(into); err != nil {
		panic(fmt.Sprintf("the simulation does not understand %s: %v", data, err))
	}
}

func (c nodeClient) Get(ctx context.Context, name string, _ metav1.GetOptions) (*corev1.Node, error) {
	return request(ctx, c.w, "node "+name, func() (*corev1.Node, error) { return c.w.api.nodes.get(name) })
}

func (c nodeClient) Patch(ctx context.Context, name string, _ types.PatchType, data []byte, _ metav1.PatchOptions, _ ...string) (*corev1.Node, error) {
	return write(ctx, c.w, "node "+name, func() (*corev1.Node, error) {
		var body corev1.Node
		decode(data, &body)
		stored, err := c.w.api.nodes.get(name)
		if err != nil {
			return nil, err
		}
		if stored.ResourceVersion != body.ResourceVersion {
			return nil, conflict(name)
		}
		n := c.w.node(name)
		c.w.patchNode(n, &body)
		return n.Node, nil
	})
}

// podKey does not depend on a pod's name, which is random.
func (c podClient) podKey(name string) string {
	if stored := c.w.api.pods.objects[name]; stored != nil {
		return "pod " + string(stored.UID)
	}
	return "pod"
}

func (c podClient) Get(ctx context.Context, name string, _ metav1.GetOptions) (*corev1.Pod, error) {
	return request(ctx, c.w, c.podKey(name), func() (*corev1.Pod, error) { return c.w.api.pods.get(name) })
}

func (c podClient) Create(ctx context.Context, object *corev1.Pod, options metav1.CreateOptions) (*corev1.Pod, error) {
	return write(ctx, c.w, "pod "+object.GenerateName+nodeOf(object), func() (*corev1.Pod, error) {
		if c.w.api.pods.objects[object.Name] != nil {
			return nil, apierrors.NewAlreadyExists(schema.GroupResource{}, object.Name)
		}
		if err := c.w.admit(object); err != nil || len(options.DryRun) > 0 {
			c.w.note("controller: asks for %s on %s: %v", image(object), nodeOf(object), err != nil)
			return object, err
		}
		if isPuller(object) {
			return c.w.createPuller(new(*object)), nil
		}
		return c.w.createPod(new(*object), true).Pod, nil
	})
}

func (c podClient) Delete(ctx context.Context, name string, options metav1.DeleteOptions) error {
	_, err := write(ctx, c.w, c.podKey(name), func() (*corev1.Pod, error) {
		stored, err := c.w.api.pods.get(name)
		if err != nil {
			return nil, err
		}
		if must := options.Preconditions; *must.UID != stored.UID || must.ResourceVersion != nil && *must.ResourceVersion != stored.ResourceVersion {
			return nil, conflict(name)
		}
		if c.w.lasts(c.w.faults.deletes) {
			return nil, errDenied
		}
		atOnce := options.GracePeriodSeconds != nil && *options.GracePeriodSeconds == 0
		if isPuller(stored) {
			c.w.deletePuller(c.w.puller(stored), atOnce)
			return nil, nil
		}
		p := c.w.pod(stored)
		c.w.note("controller: deletes %s", p.label)
		if n := c.w.node(p.node); n != nil && p.serving() && !p.held() && count(p.set.pods[p.node], (*pod).serving) == 1 {
			n.readiness(p.set).byRollout = true
		}
		if c.w.checkDelete(p); atOnce {
			c.w.removePod(p)
		} else {
			c.w.deletePod(p)
		}
		return nil, nil
	})
	return err
}

// podPatch is the strategic merge patches that the controller sends.
type podPatch struct {
	Metadata struct {
		UID                 types.UID
		ResourceVersion     string
		Labels, Annotations map[string]string
		OwnerReferences     []struct {
			metav1.OwnerReference
			Directive string `json:"$patch"`
		}
	}
	Spec struct {
		Tolerations     []corev1.Toleration
		SchedulingGates []struct {
			Name      string
			Directive string `json:"$patch"`
		}
	}
}

func (c podClient) Patch(ctx context.Context, name string, _ types.PatchType, data []byte, options metav1.PatchOptions, _ ...string) (*corev1.Pod, error) {
	return write(ctx, c.w, c.podKey(name), func() (*corev1.Pod, error) {
		var body podPatch
		decode(data, &body)
		stored, err := c.w.api.pods.get(name)
		if err != nil {
			return nil, err
		}
		if version := body.Metadata.ResourceVersion; body.Metadata.UID != stored.UID || version != "" && version != stored.ResourceVersion {
			return nil, conflict(name)
		}
		owners, faults := body.Metadata.OwnerReferences, &c.w.faults
		ungates, disowns := len(body.Spec.SchedulingGates) > 0, len(owners) == 1 && owners[0].Directive == "delete"
		if c.w.lasts(faults.updates) || ungates && c.w.lasts(faults.ungates) || disowns && c.w.lasts(faults.disowns) {
			return nil, errDenied
		}
		if len(options.DryRun) > 0 {
			return stored, nil
		}
		p := c.w.pod(stored)
		if disowns {
			c.w.checkDisown(p)
		}
		if p.held() && len(owners) > 0 {
			p.handedOver = time.Now()
		}
		c.w.changePod(p, func(pod *corev1.Pod) {
			pod.Labels, pod.Annotations = merge(pod.Labels, body.Metadata.Labels), merge(pod.Annotations, body.Metadata.Annotations)
			for _, owner := range body.Metadata.OwnerReferences {
				pod.OwnerReferences = slices.DeleteFunc(slices.Clone(pod.OwnerReferences), func(o metav1.OwnerReference) bool { return o.UID == owner.UID })
				if owner.Directive != "delete" {
					pod.OwnerReferences = append(pod.OwnerReferences, owner.OwnerReference)
				}
			}
			if body.Spec.Tolerations != nil {
				pod.Spec.Tolerations = body.Spec.Tolerations
			}
			if len(body.Spec.SchedulingGates) > 0 {
				pod.Spec.SchedulingGates = nil
			}
		})
		c.w.note("controller: patches %s: owners %d, held %t, waits %t", p.label, len(p.OwnerReferences), p.held(), p.waits())
		c.w.tendSoon(p)
		return p.Pod, nil
	})
}

func merge(base, more map[string]string) map[string]string {
	if len(more) == 0 {
		return base
	}
	all := map[string]string{}
	maps.Copy(all, base)
	maps.Copy(all, more)
	return all
}

func create[T object](ctx context.Context, t *table[T], o T) (T, error) {
	return write(ctx, t.w, "create "+o.GetName(), func() (T, error) {
		if _, exists := t.objects[o.GetName()]; exists {
			return o, apierrors.NewAlreadyExists(schema.GroupResource{}, o.GetName())
		}
		stored := o.DeepCopyObject().(T)
		stored.SetNamespace(namespace)
		return t.put(stored), nil
	})
}

func (c holderClient) Create(ctx context.Context, o *corev1.PodTemplate, _ metav1.CreateOptions) (*corev1.PodTemplate, error) {
	return create(ctx, c.w.api.holders, o)
}

func (c revisionClient) Create(ctx context.Context, o *appsv1.ControllerRevision, _ metav1.CreateOptions) (*appsv1.ControllerRevision, error) {
	return create(ctx, c.w.api.revisions, o)
}

func (c revisionClient) Update(ctx context.Context, o *appsv1.ControllerRevision, _ metav1.UpdateOptions) (*appsv1.ControllerRevision, error) {
	return write(ctx, c.w, "revision "+o.Name, func() (*appsv1.ControllerRevision, error) {
		if stored := c.w.api.revisions.objects[o.Name]; stored == nil || stored.ResourceVersion != o.ResourceVersion {
			return nil, conflict(o.Name)
		}
		return c.w.api.revisions.put(o.DeepCopy()), nil
	})
}

func (c revisionClient) Delete(ctx context.Context, name string, _ metav1.DeleteOptions) error {
	_, err := write(ctx, c.w, "revision "+name, func() (*appsv1.ControllerRevision, error) {
		stored, err := c.w.api.revisions.get(name)
		if err == nil {
			c.w.api.revisions.remove(stored.DeepCopy())
		}
		return nil, err
	})
	return err
}

func (c daemonSetClient) Get(ctx context.Context, name string, _ metav1.GetOptions) (*appsv1.DaemonSet, error) {
	return request(ctx, c.w, "daemonset "+name, func() (*appsv1.DaemonSet, error) { return c.w.api.daemonSets.get(name) })
}

func (c daemonSetClient) Create(ctx context.Context, ds *appsv1.DaemonSet, options metav1.CreateOptions) (*appsv1.DaemonSet, error) {
	return write(ctx, c.w, "daemonset "+ds.Name, func() (*appsv1.DaemonSet, error) {
		switch {
		case c.w.api.daemonSets.objects[ds.Name] != nil:
			return nil, apierrors.NewAlreadyExists(schema.GroupResource{}, ds.Name)
		case len(options.DryRun) > 0:
			return ds, nil
		default:
			return c.w.storeDaemonSet(ds.DeepCopy()), nil
		}
	})
}

func (c daemonSetClient) Patch(
	ctx context.Context, name string, _ types.PatchType, data []byte, options metav1.PatchOptions, subresource ...string,
) (*appsv1.DaemonSet, error) {
	return write(ctx, c.w, "daemonset "+name, func() (*appsv1.DaemonSet, error) {
		stored, err := c.w.api.daemonSets.get(name)
		if err != nil {
			return nil, err
		}
		next := *stored
		if len(subresource) > 0 {
			next.Status.Conditions = nil
			decode(data, &next)
		} else {
			applyOperations(data, &next)
		}
		switch {
		case next.ResourceVersion != stored.ResourceVersion:
			return nil, conflict(name)
		case len(options.DryRun) > 0:
			return &next, nil
		case len(subresource) > 0:
			c.w.api.daemonSets.put(&next)
			c.w.checkStatus(c.w.set(name))
			return &next, nil
		case c.w.lasts(c.w.faults.daemonSets):
			return nil, errDenied
		default:
			return c.w.storeDaemonSet(&next), nil
		}
	})
}

func applyOperations(data []byte, ds *appsv1.DaemonSet) {
	var operations patch.Operations
	decode(data, &operations)
	for _, o := range operations {
		map[string]func([]byte){
			"/metadata/labels": replacing(&ds.Labels), "/metadata/annotations": replacing(&ds.Annotations),
			"/metadata/resourceVersion": replacing(&ds.ResourceVersion), "/spec": replacing(&ds.Spec), "/spec/template": replacing(&ds.Spec.Template),
			"/spec/updateStrategy": replacing(&ds.Spec.UpdateStrategy), "/spec/minReadySeconds": replacing(&ds.Spec.MinReadySeconds),
			"/spec/revisionHistoryLimit": replacing(&ds.Spec.RevisionHistoryLimit),
		}[o.Path](o.Value)
	}
}

func replacing[T any](field *T) func([]byte) {
	return func(data []byte) {
		var value T
		decode(data, &value)
		*field = value
	}
}

// storeDaemonSet counts generations as the apiserver does.
func (w *world) storeDaemonSet(ds *appsv1.DaemonSet) *appsv1.DaemonSet {
	before, set := w.api.daemonSets.objects[ds.Name], w.set(ds.Name)
	changed := before == nil || !equality.Semantic.DeepEqual(before.Spec.Template, ds.Spec.Template)
	if changed {
		set.templateGeneration++
	}
	if changed || before.Spec.MinReadySeconds != ds.Spec.MinReadySeconds {
		ds.Generation++
	}
	ds.Namespace = namespace
	ds.Annotations = merge(ds.Annotations, map[string]string{appsv1.DeprecatedTemplateGeneration: strconv.Itoa(set.templateGeneration)})
	if w.api.daemonSets.put(ds); changed {
		w.note("apiserver: %s stores %s", ds.Name, ds.Spec.Template.Spec.Containers[0].Image)
		w.checkStoredTemplate(set, before)
	}
	w.builtinSees(set, w.nodes...)
	return ds
}

// The state is served in the caller's goroutine. The store holds a mutex while
// it writes, and a bubble cannot tell that a goroutine which waits for a mutex is at rest.
func (c stateClient) Get(context.Context, string, metav1.GetOptions) (*corev1.ConfigMap, error) {
	if c.w.api.state == nil {
		return nil, apierrors.NewNotFound(schema.GroupResource{}, "state")
	}
	return c.w.api.state, nil
}

func (c stateClient) Create(ctx context.Context, cm *corev1.ConfigMap, _ metav1.CreateOptions) (*corev1.ConfigMap, error) {
	return c.Update(ctx, cm, metav1.UpdateOptions{})
}

func (c stateClient) Update(ctx context.Context, cm *corev1.ConfigMap, _ metav1.UpdateOptions) (*corev1.ConfigMap, error) {
	if c.w.lasts(c.w.faults.requests) && c.w.faults.requests.Unix()%2 == 0 {
		return nil, errors.New("the state cannot be written")
	}
	if ctx.Err() == nil {
		c.w.api.post(func() { c.w.api.state, c.w.api.writes = cm, c.w.api.writes+1 })
	}
	return cm, ctx.Err()
}

package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	kjson "sigs.k8s.io/json"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

// header is what every object is read for, whatever its kind.
type header struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Metadata   struct {
		Name string `json:"name"`
	} `json:"metadata"`
	Items []json.RawMessage `json:"items"`
}

func (d Document) header() header {
	var h header
	// A field of the wrong type stays empty, and the caller reports that.
	_ = kjson.UnmarshalCaseSensitivePreserveInts(d.JSON, &h)
	return h
}

// Kind is the document's kind, or empty if it is no Kubernetes object.
func (d Document) Kind() string { return d.header().Kind }

// Objects returns the items of a List, and any other document by itself.
func (d Document) Objects() []Document {
	h := d.header()
	if h.Kind != "List" && (!strings.HasSuffix(h.Kind, "List") || h.Items == nil) {
		return []Document{d}
	}
	var all []Document
	for i, raw := range h.Items {
		all = append(all, d.item(i, raw).Objects()...)
	}
	return all
}

func (r *reader) readObject(doc Document, namespace string, in *Input) {
	for _, object := range doc.Objects() {
		h := object.header()
		switch {
		case h.Kind == "":
			r.refuse(object, "", "this is no Kubernetes object, as it has no kind",
				"add apiVersion and kind to a manifest, or put settings under the key "+SettingsKey)
		case h.Kind == "Secret":
			r.refuse(object, "", fmt.Sprintf("Secret %q does not belong in a ConfigMap, where more people can read it", h.Metadata.Name),
				"remove it and apply it by itself")
		case h.Kind != "DaemonSet" && alike(h.Kind, "DaemonSet"):
			r.refuse(object, "kind", fmt.Sprintf("unknown kind %q", h.Kind), "write DaemonSet")
		case h.Kind != "DaemonSet":
			in.NotApplied = append(in.NotApplied, h.Kind+" "+h.Metadata.Name)
		case h.APIVersion != appsv1.SchemeGroupVersion.String():
			r.refuse(object, "apiVersion", fmt.Sprintf("DaemonSets of %q are not supported", h.APIVersion), "write apps/v1")
		default:
			r.readDaemonSet(object, namespace, in)
		}
	}
}

func (r *reader) readDaemonSet(doc Document, namespace string, in *Input) {
	before := len(r.problems)
	r.refuseRepeats(doc, doc.tree)
	r.locate(doc, "", doc.JSON, reflect.TypeFor[appsv1.DaemonSet]())
	if len(r.problems) > before {
		return
	}
	var ds appsv1.DaemonSet
	if err := kjson.UnmarshalCaseSensitivePreserveInts(doc.JSON, &ds); err != nil {
		r.refuse(doc, "", err.Error(), "correct the manifest")
		return
	}
	if ds.Namespace == "" {
		ds.Namespace = namespace
	}
	r.checkDaemonSet(doc, &ds)
	entry := DaemonSet{Manifest: Clean(&ds), Source: doc.key}
	if twin, found := in.Find(entry.Key()); found {
		r.refuse(doc, "metadata.name", fmt.Sprintf("DaemonSet %s is also in %s", entry.Key(), twin.Source), "keep one of the two, or rename one")
		return
	}
	in.DaemonSets = append(in.DaemonSets, entry)
}

// checkDaemonSet covers what the controller relies on. The rest is for the
// apiserver to judge, whose rules depend on its version.
func (r *reader) checkDaemonSet(doc Document, ds *appsv1.DaemonSet) {
	if len(validation.IsDNS1123Subdomain(ds.Name)) > 0 {
		r.refuse(doc, "metadata.name", fmt.Sprintf("%q is no valid name", ds.Name), "use lower-case letters, digits, - and .")
	}
	if ds.Namespace != "" && len(validation.IsDNS1123Label(ds.Namespace)) > 0 {
		r.refuse(doc, "metadata.namespace", fmt.Sprintf("%q is no valid namespace", ds.Namespace), "use lower-case letters, digits and -")
	}
	switch selector, err := metav1.LabelSelectorAsSelector(ds.Spec.Selector); {
	case err != nil:
		r.refuse(doc, "spec.selector", err.Error(), "correct the selector")
	case ds.Spec.Selector == nil || selector.Empty():
		r.refuse(doc, "spec.selector", "the selector is missing or empty", "set matchLabels to labels of the pod template")
	case !selector.Matches(labels.Set(ds.Spec.Template.Labels)):
		r.refuse(doc, "spec.selector", "the selector does not match the pod template's labels", "add the selector's labels to spec.template.metadata.labels")
	}
	if len(ds.Spec.Template.Spec.Containers) == 0 {
		r.refuse(doc, "spec.template.spec.containers", "the pod has no container", "add one")
	}
}

// Clean returns a DaemonSet as its author would write it: without its status
// and without what servers, kubectl and this controller add to its metadata.
func Clean(ds *appsv1.DaemonSet) *appsv1.DaemonSet {
	own := func(all map[string]string) map[string]string {
		kept := maps.Clone(all)
		maps.DeleteFunc(kept, func(key, _ string) bool {
			return strings.HasPrefix(key, names.Prefix) || key == corev1.LastAppliedConfigAnnotation || key == appsv1.DeprecatedTemplateGeneration
		})
		if len(kept) == 0 {
			return nil
		}
		return kept
	}
	return &appsv1.DaemonSet{
		TypeMeta:   metav1.TypeMeta{APIVersion: appsv1.SchemeGroupVersion.String(), Kind: "DaemonSet"},
		ObjectMeta: metav1.ObjectMeta{Name: ds.Name, Namespace: ds.Namespace, Labels: own(ds.Labels), Annotations: own(ds.Annotations)},
		Spec:       *ds.Spec.DeepCopy(),
	}
}

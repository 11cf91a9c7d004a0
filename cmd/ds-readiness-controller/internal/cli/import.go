package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

type importer struct {
	*session
	paths       []string
	selector    string
	passthrough bool

	configMap corev1.ConfigMap
	others    []config.Document
}

func importCommand(s *session) *cobra.Command {
	im := &importer{session: s}
	cmd := &cobra.Command{
		Use:   "import [[NAMESPACE/]NAME...]",
		Short: "Print the ConfigMap for DaemonSets in the cluster or in files",
		Long: `Prints the ConfigMap that puts DaemonSets under the controller, and changes nothing.
With no name it takes every DaemonSet in the files, or else in the namespace.`,
		Example: `  ds-readiness-controller import -n datadog | kubectl apply -f -
  helm template agent ./chart | ds-readiness-controller import -f - --passthrough`,
		RunE: func(cmd *cobra.Command, named []string) error { return im.run(cmd.Context(), named) },
		ValidArgsFunction: s.completing(func(ctx context.Context) ([]string, error) {
			list, err := s.client.AppsV1().DaemonSets(s.key.Namespace).List(ctx, metav1.ListOptions{})
			var offered []string
			for _, ds := range list.Items {
				offered = append(offered, ds.Name)
			}
			return offered, err
		}),
	}
	fileFlag(cmd, &im.paths)
	cmd.Flags().StringVarP(&im.selector, "selector", "l", "", "Take the live DaemonSets with these labels.")
	cmd.Flags().BoolVar(&im.passthrough, "passthrough", false, "Print the files' other objects too, as a Helm post-renderer must.")
	return cmd
}

func (im *importer) run(ctx context.Context, named []string) error {
	im.configMap = corev1.ConfigMap{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
		// Without a namespace, the ConfigMap goes where kubectl or Helm puts the rest.
		ObjectMeta: metav1.ObjectMeta{Name: im.key.Name, Namespace: *im.kube.Namespace},
		Data:       map[string]string{},
	}
	var err error
	switch {
	case im.selector != "" && len(im.paths)+len(named) > 0:
		err = errors.New("--selector picks among live DaemonSets; leave out -f and the names")
	case len(im.paths) > 0:
		err = im.fromFiles(named)
	case im.passthrough:
		err = errors.New("--passthrough prints the other objects of files; add -f FILE, or -f - for standard input")
	default:
		err = im.fromCluster(ctx, named)
	}
	if err != nil {
		return err
	}
	if _, err := config.Parse(&im.configMap); err != nil {
		return fmt.Errorf("the controller would refuse this ConfigMap:\n%w", err)
	}
	return im.write()
}

func (im *importer) add(meta metav1.ObjectMeta, manifest []byte) {
	// A key has at most 253 characters.
	name := meta.Name[:min(len(meta.Name), 240)]
	key := name + ".yaml"
	for n := 2; key == config.SettingsKey || im.configMap.Data[key] != ""; n++ {
		key = fmt.Sprintf("%s-%d.yaml", name, n)
	}
	im.configMap.Data[key] = string(manifest)
}

func (im *importer) fromCluster(ctx context.Context, named []string) error {
	if err := im.connect(); err != nil {
		return err
	}
	im.configMap.Namespace = im.key.Namespace
	var live []appsv1.DaemonSet
	for _, name := range named {
		key := config.Key{Namespace: im.key.Namespace, Name: name}
		if namespace, name, qualified := strings.Cut(name, "/"); qualified {
			key = config.Key{Namespace: namespace, Name: name}
		}
		ds, err := im.client.AppsV1().DaemonSets(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})
		if err != nil {
			return fmt.Errorf("%w in namespace %s; see `kubectl get daemonsets -A`, and write NAMESPACE/NAME", err, key.Namespace)
		}
		live = append(live, *ds)
	}
	if len(named) == 0 {
		list, err := im.client.AppsV1().DaemonSets(im.key.Namespace).List(ctx, metav1.ListOptions{LabelSelector: im.selector})
		if err != nil {
			return err
		}
		live = list.Items
		if len(live) == 0 {
			return fmt.Errorf("found no DaemonSet in namespace %s; pass another with -n, or files with -f", im.key.Namespace)
		}
	}
	for i := range live {
		ds := daemon.Manifest(&live[i])
		text, err := yaml.Marshal(patch.Object{"apiVersion": ds.APIVersion, "kind": ds.Kind, "metadata": ds.ObjectMeta, "spec": ds.Spec})
		if err != nil {
			return err
		}
		im.add(ds.ObjectMeta, text)
	}
	// Applying the result must not reset the settings.
	current, err := existing(im.client.CoreV1().ConfigMaps(im.key.Namespace).Get(ctx, im.key.Name, metav1.GetOptions{}))
	if err == nil && current != nil && current.Data[config.SettingsKey] != "" {
		im.configMap.Data[config.SettingsKey] = current.Data[config.SettingsKey]
	}
	return err
}

func (im *importer) fromFiles(named []string) error {
	files, err := im.readFiles(im.paths)
	if err != nil {
		return err
	}
	unseen, taken := slices.Clone(named), 0
	for _, f := range files {
		objects, err := f.objects()
		if err != nil {
			return err
		}
		if f.settings() && !slices.ContainsFunc(objects, func(o object) bool { return o.Kind() != "" }) {
			if im.configMap.Data[config.SettingsKey], err = config.Text(f.content); err != nil {
				return err
			}
			continue
		}
		for _, o := range objects {
			meant := func(name string) bool {
				return name == o.Name || name == cmp.Or(o.Namespace, im.configMap.Namespace)+"/"+o.Name
			}
			switch {
			case o.Kind() == "":
				return fmt.Errorf("%s holds a document with no kind; give only Kubernetes manifests, and name the settings %s", f.path, config.SettingsKey)
			case o.Kind() != "DaemonSet" || len(named) > 0 && !slices.ContainsFunc(named, meant):
				im.others = append(im.others, o.Document)
			default:
				unseen, taken = slices.DeleteFunc(unseen, meant), taken+1
				im.add(o.ObjectMeta, o.YAML())
			}
		}
	}
	switch {
	case len(unseen) > 0:
		return fmt.Errorf("the files hold no DaemonSet %s; check the name, or give none to take all", strings.Join(unseen, ", "))
	// Settings by themselves may be the gate alone.
	case taken == 0 && (len(files) > 1 || im.configMap.Data[config.SettingsKey] == ""):
		return errors.New("the files hold no DaemonSet; check what was rendered")
	}
	return nil
}

func (im *importer) write() error {
	if !im.passthrough && len(im.others) > 0 {
		im.remark("Left out %s; go on applying the rest as before, or pass --passthrough.", counted(len(im.others), "other object"))
		im.others = nil
	}
	var out bytes.Buffer
	if im.format == asJSON {
		whole := patch.JSON(im.configMap)
		if im.passthrough {
			items := []json.RawMessage{whole}
			for _, other := range im.others {
				items = append(items, other.JSON)
			}
			whole = patch.JSON(patch.Object{"apiVersion": "v1", "kind": "List", "items": items})
		}
		if err := json.Indent(&out, append(whole, '\n'), "", "  "); err != nil {
			return err
		}
	} else {
		text, err := yaml.Marshal(im.configMap)
		if err != nil {
			return err
		}
		out.Write(text)
		for _, other := range im.others {
			out.WriteString("---\n")
			out.Write(other.YAML())
		}
	}
	_, err := out.WriteTo(im.Out)
	return err
}

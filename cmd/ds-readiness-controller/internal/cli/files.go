package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// largestFile is far above a ConfigMap's limit, as a chart's output holds much else.
const largestFile = 64 << 20

// file is one argument of -f.
type file struct {
	path    string
	content []byte
}

func (f file) settings() bool { return filepath.Base(f.path) == config.SettingsKey }

func fileFlag(cmd *cobra.Command, paths *[]string) {
	cmd.Flags().StringArrayVarP(paths, "filename", "f", nil,
		"A file, a folder of YAML and JSON files, or - for standard input. Can be repeated. A file named config.yaml holds the settings.")
}

func (s *session) readFiles(paths []string) ([]file, error) {
	if len(paths) == 0 {
		return nil, errors.New("no input; name the manifests, or the ConfigMap, with -f FILE")
	}
	var files []file
	for _, path := range paths {
		for _, path := range expand(path) {
			f, err := s.readFile(path)
			switch {
			case err != nil:
				return nil, err
			case slices.ContainsFunc(files, func(other file) bool { return other.path == f.path }):
				return nil, fmt.Errorf("%s is named twice; name it once", f.path)
			case f.settings() && slices.ContainsFunc(files, file.settings):
				return nil, fmt.Errorf("%s is a second %s; give only one", f.path, config.SettingsKey)
			}
			files = append(files, f)
		}
	}
	return files, nil
}

// expand lists a folder's manifests, and leaves any other path as it is.
func expand(path string) []string {
	entries, err := os.ReadDir(path)
	if err != nil || path == "-" {
		return []string{path}
	}
	var paths []string
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(entry.Name())) {
			paths = append(paths, filepath.Join(path, entry.Name()))
		}
	}
	return paths
}

func (s *session) readFile(path string) (file, error) {
	from := s.In
	if path == "-" {
		path = "standard input"
	} else {
		opened, err := os.Open(path)
		if err != nil {
			return file{}, fmt.Errorf("%w; check the path after -f", err)
		}
		defer opened.Close()
		from = opened
	}
	content, err := io.ReadAll(io.LimitReader(from, largestFile+1))
	if len(content) > largestFile {
		err = fmt.Errorf("%s is larger than %d MiB; give only Kubernetes manifests", path, largestFile>>20)
	}
	return file{path: path, content: content}, err
}

// object is one manifest in a file.
type object struct {
	config.Document
	metav1.ObjectMeta
}

func (f file) objects() ([]object, error) {
	docs, err := config.Documents(f.path, f.content)
	var all []object
	for _, doc := range docs {
		for _, item := range doc.Objects() {
			var header metav1.PartialObjectMetadata
			// What is wrong with a DaemonSet is for config.Parse to say.
			_ = json.Unmarshal(item.JSON, &header)
			all = append(all, object{item, header.ObjectMeta})
		}
	}
	return all, err
}

// asConfigMap returns the ConfigMap that the files stand for. Whole is set if
// they hold that ConfigMap itself, and not the files that it is made from.
func (s *session) asConfigMap(files []file) (cm *corev1.ConfigMap, whole bool, err error) {
	cm = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: s.key.Namespace}, BinaryData: map[string][]byte{}}
	var candidates []object
	loose := false
	for _, f := range files {
		objects, err := f.objects()
		if err != nil {
			return nil, false, err
		}
		for _, o := range objects {
			loose = loose || o.Kind() == "DaemonSet"
			if o.Kind() == "ConfigMap" {
				candidates = append(candidates, o)
			}
		}
		// The path stands in for the key, so that a problem names the file.
		key := f.path
		if f.settings() {
			key = config.SettingsKey
		}
		cm.BinaryData[key] = f.content
	}
	if len(candidates) > 1 {
		candidates = slices.DeleteFunc(candidates, func(o object) bool { return o.Name != s.key.Name })
	}
	if loose || len(candidates) != 1 {
		return cm, false, nil
	}
	cm = &corev1.ConfigMap{ObjectMeta: cm.ObjectMeta}
	if err := json.Unmarshal(candidates[0].JSON, cm); err != nil {
		return nil, false, fmt.Errorf("ConfigMap %s cannot be read (%w); each value under data must be text, as after `key: |`", candidates[0].Name, err)
	}
	if cm.Namespace == "" {
		cm.Namespace = s.key.Namespace
	}
	return cm, true, nil
}

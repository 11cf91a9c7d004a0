//go:build e2e

package e2e

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"path"
	"strconv"
	"time"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

// containerd speaks plain HTTP to a registry on loopback.
const registryAddress = "127.0.0.1:5000"

// registry serves the archives that hack/e2e.sh has written, each under a tag.
type registry struct {
	manifests map[string]oci.Descriptor // by tag, and by digest
	blobs     map[string]blob           // by digest
}

type blob struct {
	content []byte
	takes   time.Duration
}

// startRegistry takes, for each tag, how long its layer is to take.
func (c *cluster) startRegistry(tags map[string]time.Duration) *registry {
	r := &registry{manifests: map[string]oci.Descriptor{}, blobs: map[string]blob{}}
	for tag, takes := range tags {
		if err := r.load(tc.Root(c, "dist", tag+".tar"), tag, takes); err != nil {
			c.Fatal(err)
		}
	}
	routes := http.NewServeMux()
	routes.HandleFunc("/v2/agent/manifests/{reference}", r.serveManifest)
	routes.HandleFunc("/v2/agent/blobs/{digest}", r.serveBlob)
	c.serve(registryAddress, routes)
	return r
}

func (r *registry) load(archive, tag string, takes time.Duration) error {
	file, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer file.Close()
	files := map[string][]byte{}
	for entries := tar.NewReader(file); ; {
		entry, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err == nil {
			files[path.Base(entry.Name)], err = io.ReadAll(entries)
		}
		if err != nil {
			return err
		}
	}
	var index oci.Index
	if err := json.Unmarshal(files[oci.ImageIndexFile], &index); err != nil {
		return err
	}
	about := index.Manifests[0]
	var manifest oci.Manifest
	if err := json.Unmarshal(files[about.Digest.Encoded()], &manifest); err != nil {
		return err
	}
	r.manifests[tag], r.manifests[about.Digest.String()] = about, about
	for _, part := range []oci.Descriptor{about, manifest.Config} {
		r.blobs[part.Digest.String()] = blob{content: files[part.Digest.Encoded()]}
	}
	layer := manifest.Layers[0].Digest
	r.blobs[layer.String()] = blob{files[layer.Encoded()], takes}
	return nil
}

func (r *registry) serveManifest(w http.ResponseWriter, request *http.Request) {
	about, found := r.manifests[request.PathValue("reference")]
	if !found {
		http.NotFound(w, request)
		return
	}
	w.Header().Set("Content-Type", about.MediaType)
	w.Header().Set("Docker-Content-Digest", about.Digest.String())
	request.SetPathValue("digest", about.Digest.String())
	r.serveBlob(w, request)
}

func (r *registry) serveBlob(w http.ResponseWriter, request *http.Request) {
	const chunks = 100
	b, found := r.blobs[request.PathValue("digest")]
	if !found {
		http.NotFound(w, request)
		return
	}
	w.Header().Set("Content-Length", strconv.Itoa(len(b.content)))
	began := time.Now()
	for i := range chunks {
		time.Sleep(time.Until(began.Add(b.takes * time.Duration(i+1) / chunks)))
		if _, err := w.Write(b.content[len(b.content)*i/chunks : len(b.content)*(i+1)/chunks]); err != nil {
			return
		}
	}
}
